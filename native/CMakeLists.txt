# Builds the native KL kernel. `pip install .` runs this, and goes on without the kernel if it fails.
cmake_minimum_required(VERSION 3.20)
set(CMAKE_CXX_FLAGS_RELEASE -O2 CACHE STRING "")
project(wcgibbs_kernel LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Never add -ffast-math: the solver relies on NaN, on infinities and on the order of its sums.
add_compile_options(-Wall -Wextra -ffp-contract=fast -fno-math-errno -fno-trapping-math)

# The baseline comes first. Where two objects both define a function of the standard library, the
# linker keeps the first, and that one must run on every processor.
set(instruction_sets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets avx2 avx512)
  set(flags_avx2 -mavx2 -mfma)
  set(flags_avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma)
  add_compile_definitions(WCGIBBS_FOR_X86)
endif()
foreach(instructions ${instruction_sets})
  foreach(real float double)
    set(name solve_${real}_${instructions})
    add_library(${name} OBJECT solve.cc)
    target_compile_definitions(${name} PRIVATE WCGIBBS_REAL=${real} WCGIBBS_SOLVER=${name})
    target_compile_options(${name} PRIVATE ${flags_${instructions}})
    list(APPEND solvers $<TARGET_OBJECTS:${name}>)
  endforeach()
endforeach()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0] + '/include')"
    OUTPUT_VARIABLE JAXLIB_INCLUDE OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
else()
  # A test that needs no Python, so that it can run on an emulated processor.
  find_package(Threads REQUIRED)
  add_executable(check ../tests/native/check.cc ${solvers})
  target_include_directories(check PRIVATE .)
  target_link_libraries(check PRIVATE Threads::Threads)
endif()

if(JAXLIB_INCLUDE)
  add_library(kernel MODULE binding.cc ${solvers})
  target_include_directories(kernel SYSTEM PRIVATE "${JAXLIB_INCLUDE}")
  set_target_properties(kernel PROPERTIES PREFIX lib SUFFIX .so)
  install(TARGETS kernel LIBRARY DESTINATION wcgibbs/_backend)
endif()
