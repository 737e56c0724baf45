#pragma once

#include "ParticleMap.h"

namespace TorchOpPlugin {

/** Copies some particles' positions to the host. It shares no array with an evaluation. */
class Readout {
public:
    /** `cc` belongs to an outermost Context, and has to be selected for every call. */
    Readout(OpenMM::ComputeContext& cc, const std::vector<int>& particles);

    /** Give the positions as a State has them, for the nine numbers of the present box. */
    void read(const std::vector<double>& box, std::vector<double>& positions);

private:
    const int numRows;
    ParticleMap particleMap;
    std::vector<double> lastBox;
    OpenMM::ComputeArray deviceBox, rows;
    OpenMM::ComputeKernel gather;
};

} // namespace TorchOpPlugin
