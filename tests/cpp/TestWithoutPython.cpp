// A C++ program defines an operator with TORCH_LIBRARY and runs it as a force.

#include "OpenMM.h"
#include "TorchOpForce.h"
#include "openmm/internal/AssertionUtilities.h"
#include "openmm/serialization/XmlSerializer.h"
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <dlfcn.h>
#include <iostream>
#include <torch/library.h>

using namespace OpenMM;
using TorchOpPlugin::TorchOpForce;
using Results = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

/** E = k Σx², and its derivative by k. */
static Results well(const at::Tensor& x, const at::Tensor&, const at::Tensor& parameters) {
    at::Tensor sum = x.square().sum();
    return {parameters[0] * sum, -2 * parameters[0] * x, sum.reshape({1})};
}

static Results truncated(const at::Tensor& x, const at::Tensor&, const at::Tensor& parameters) {
    return {x.sum(), x.slice(0, 1), parameters};
}

TORCH_LIBRARY(example, library) {
    library.def("well", well);
    library.def("truncated", truncated);
}

static std::unique_ptr<System> makeSystem(const std::string& name) {
    auto system = std::make_unique<System>();
    for (int i = 0; i < 3; i++)
        system->addParticle(1.0);
    auto* force = new TorchOpForce(name);
    force->setParticles({2, 0});
    force->addGlobalParameter("k", 2.0);
    force->addEnergyParameterDerivative("k");
    system->addForce(force);
    return system;
}

static State evaluate(const System& system) {
    VerletIntegrator integrator(0.001);
    Context context(system, integrator, Platform::getPlatformByName("Reference"));
    context.setPositions({Vec3(1, 2, 3), Vec3(9, 9, 9), Vec3(0, 0, 1)});
    return context.getState(State::Energy | State::Forces | State::ParameterDerivatives);
}

static void testSavedAndLoaded() {
    std::stringstream xml;
    XmlSerializer::serialize(makeSystem("example::well").get(), "System", xml);
    State state = evaluate(*std::unique_ptr<System>(XmlSerializer::deserialize<System>(xml)));
    ASSERT_EQUAL_TOL(30.0, state.getPotentialEnergy(), 1e-12);
    ASSERT_EQUAL_VEC(Vec3(-4, -8, -12), state.getForces()[0], 1e-12);
    ASSERT_EQUAL_VEC(Vec3(0, 0, 0), state.getForces()[1], 0.0);
    ASSERT_EQUAL_VEC(Vec3(0, 0, -4), state.getForces()[2], 1e-12);
    ASSERT_EQUAL_TOL(15.0, state.getEnergyParameterDerivatives().at("k"), 1e-12);
}

static void testError(const std::string& name, const std::string& cause) {
    std::string message;
    try {
        evaluate(*makeSystem(name));
    } catch (const OpenMMException& error) {
        message = error.what();
    }
    ASSERT(message.find(name) != std::string::npos && message.find(cause) != std::string::npos);
}

int main(int count, char** arguments) {
    try {
        ASSERT(count == 2 && dlsym(RTLD_DEFAULT, "Py_IsInitialized") == nullptr);
        Platform::loadPluginLibrary(arguments[1]);
        testSavedAndLoaded();
        testError("example::truncated", "shape (1, 3), but the positions have (2, 3)");
        testError("example::missing", "find or run the operator");
    } catch (const std::exception& error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
    return 0;
}
