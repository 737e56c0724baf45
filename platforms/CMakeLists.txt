set(openmm_headers ${OPENMM_INCLUDE_DIR}/openmm)

torchop_add_plugin(OpenMMTorchOpReference reference/ReferenceTorchOpKernel.cpp)
target_include_directories(OpenMMTorchOpReference SYSTEM PRIVATE ${openmm_headers}/reference)

# Each of OpenMM's GPU platforms has its own copy of the common classes, and so has each plugin.
add_library(TorchOpCommon OBJECT
    common/CommonTorchOpKernel.cpp common/ParticleMap.cpp common/Readout.cpp)
target_include_directories(TorchOpCommon PUBLIC common)
target_link_libraries(TorchOpCommon PUBLIC OpenMMTorchOp)
set_target_properties(TorchOpCommon PROPERTIES CXX_VISIBILITY_PRESET hidden)
torchop_embed_kernel(TorchOpCommon ${CMAKE_CURRENT_SOURCE_DIR}/common/transfer.cc)

if(TORCHOP_OPENCL)
    torchop_add_plugin(OpenMMTorchOpOpenCL opencl/OpenCLTorchOpKernel.cpp)
    target_include_directories(OpenMMTorchOpOpenCL SYSTEM PRIVATE ${openmm_headers}/opencl)
    target_link_libraries(OpenMMTorchOpOpenCL PRIVATE TorchOpCommon)
    torchop_needs_at_run_time(OpenMMTorchOpOpenCL libOpenMMOpenCL.so)
endif()

if(TORCHOP_CUDA)
    torchop_add_plugin(OpenMMTorchOpCUDA
        cuda/CheckedScatter.cpp
        cuda/CudaTorchOpKernel.cpp
        cuda/Gather.cpp
        cuda/GraphReplay.cpp
        cuda/ImportTable.cpp
        cuda/ResidentEvaluation.cpp
        cuda/SharedContext.cpp
        cuda/StreamFork.cpp
        cuda/StreamGroup.cpp)
    target_include_directories(OpenMMTorchOpCUDA SYSTEM PRIVATE
        ${openmm_headers}/cuda ${CUDA_DRIVER_INCLUDE_DIR} ${CUDA_CRT_INCLUDE_DIR})
    target_link_libraries(OpenMMTorchOpCUDA PRIVATE TorchOpCommon)
    torchop_embed_kernel(OpenMMTorchOpCUDA ${CMAKE_CURRENT_SOURCE_DIR}/cuda/resident.cu)
    torchop_needs_at_run_time(OpenMMTorchOpCUDA libOpenMMCUDA.so)
    torchop_needs_at_run_time(OpenMMTorchOpCUDA libcuda.so.1)
endif()
