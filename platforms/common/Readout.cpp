#include "Readout.h"
#include "kernels/transfer.h"

using namespace OpenMM;

namespace TorchOpPlugin {

Readout::Readout(ComputeContext& cc, const std::vector<int>& particles)
    : numRows(particles.size()), particleMap(cc, particles) {
    int wide = cc.getSupportsDoublePrecision() ? sizeof(double) : sizeof(float);
    deviceBox.initialize(cc, 9, wide, "torchOpReadoutBox");
    rows.initialize(cc, 3 * numRows, wide, "torchOpReadoutRows");
    gather = cc.compileProgram(KernelSources::transfer)->createKernel("gatherForHost");
    for (ArrayInterface* array : particleMap.getSourceArrays())
        gather->addArg(*array);
    gather->addArg(deviceBox);
    gather->addArg(numRows);
    gather->addArg(rows);
}

void Readout::read(const std::vector<double>& box, std::vector<double>& positions) {
    particleMap.update();
    if (box != lastBox) {
        deviceBox.upload(box, true);
        lastBox = box;
    }
    gather->execute(numRows);
    rows.download(positions, true);
}

} // namespace TorchOpPlugin
