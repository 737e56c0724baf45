execute_process(
    COMMAND ${Python_EXECUTABLE} -c
        "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE python_torch OUTPUT_STRIP_TRAILING_WHITESPACE)
set(TORCH_DIR ${python_torch} CACHE PATH "The folder with torch's include and lib")
find_library(TORCH_CPU_LIBRARY torch_cpu HINTS ${TORCH_DIR}/lib REQUIRED)
find_library(C10_LIBRARY c10 HINTS ${TORCH_DIR}/lib REQUIRED)

add_executable(TestWithoutPython TestWithoutPython.cpp TestTorchAbi.cpp)
target_compile_features(TestWithoutPython PRIVATE cxx_std_20)
target_include_directories(TestWithoutPython SYSTEM PRIVATE ${TORCH_DIR}/include)
target_link_libraries(TestWithoutPython PRIVATE OpenMMTorchOp ${TORCH_CPU_LIBRARY} ${C10_LIBRARY})
add_test(NAME WithoutPython
    COMMAND TestWithoutPython $<TARGET_FILE:OpenMMTorchOpReference>)
