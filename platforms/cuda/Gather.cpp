#include "Gather.h"
#include "TensorView.h"

using namespace OpenMM;

namespace TorchOpPlugin {

constexpr int BlockSize = 64;

Gather::Gather(CudaContext& cu, const Operator& op, CUmodule module, ParticleMap& particleMap,
               ArrayInterface& scalars)
    : cu(cu), op(op), kernel(cu.getKernel(module, "gatherTensors")) {
    for (ArrayInterface* array : particleMap.getSourceArrays())
        arrays.push_back(&cu.unwrap(*array).getDevicePointer());
    arrays.push_back(&cu.unwrap(scalars).getDevicePointer());
}

void Gather::run(const Operator::Inputs& inputs) {
    int numRows = op.particles.size(), numParameters = op.parameterNames.size();
    double lengthUnit = op.getConvention().lengthUnit;
    TensorView positions(inputs.positions), box(inputs.box), parameters(inputs.parameters);
    void* arguments[] = {arrays[0],      arrays[1],   arrays[2],  arrays[3], &numRows,
                         &numParameters, &lengthUnit, &positions, &box,      &parameters};

    CUlaunchAttribute early{};
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
    CUlaunchConfig launch{};
    // A last block takes the box and the parameters, so that no thread does two loads in turn.
    launch.gridDimX = (numRows + BlockSize - 1) / BlockSize + 1;
    launch.blockDimX = BlockSize;
    launch.gridDimY = launch.gridDimZ = launch.blockDimY = launch.blockDimZ = 1;
    launch.hStream = cu.getCurrentStream();
    launch.attrs = &early;
    launch.numAttrs = cu.getComputeCapability() >= 9;
    check(cuLaunchKernelEx(&launch, kernel, arguments, nullptr), "gather the model's inputs");
}

} // namespace TorchOpPlugin
