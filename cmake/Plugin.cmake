# Functions that describe the platform plugins.

function(torchop_add_plugin target)
    add_library(${target} MODULE ${ARGN})
    target_link_libraries(${target} PRIVATE OpenMMTorchOp)
    set_target_properties(${target} PROPERTIES
        CXX_VISIBILITY_PRESET hidden
        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/plugins
        INSTALL_RPATH "$ORIGIN;$ORIGIN/..")
    install(TARGETS ${target} LIBRARY DESTINATION ${TORCHOP_LIBRARY_DESTINATION}/plugins)
endfunction()

# Make a target need a library at run time that the building machine may lack, such as the CUDA
# driver. Linking to an empty library of the same name records the need.
function(torchop_needs_at_run_time target soname)
    string(MAKE_C_IDENTIFIER ${soname} placeholder)
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/placeholders/empty.cpp CONTENT "")
    add_library(${placeholder} SHARED ${PROJECT_BINARY_DIR}/placeholders/empty.cpp)
    set_target_properties(${placeholder} PROPERTIES
        NO_SONAME ON LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/placeholders)
    target_link_options(${placeholder} PRIVATE LINKER:-soname,${soname})
    add_dependencies(${target} ${placeholder})
    target_link_options(${target} PRIVATE LINKER:--no-as-needed $<TARGET_FILE:${placeholder}>)
endfunction()

# Offer a kernel file as the string KernelSources::<stem> in "kernels/<stem>.h".
function(torchop_embed_kernel target file)
    cmake_path(GET file STEM stem)
    file(READ ${file} source)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/kernels/${stem}.h @ONLY CONTENT [[
#pragma once
namespace TorchOpPlugin::KernelSources {
inline constexpr const char* @stem@ = R"source(@source@)source";
}
]])
    target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR}/generated)
endfunction()
