// openmmtorchop._native. OpenMM's objects belong to SWIG, and arrive here as addresses.

#include "PythonHost.h"
#include "TextLocale.h"
#include "TorchOpActivity.h"
#include "internal/Nesting.h"
#include "internal/Rehearsal.h"
#include "openmm/OpenMMException.h"
#include <algorithm>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

namespace py = pybind11;
using namespace TorchOpPlugin;

namespace {

OpenMM::Context& asContext(uintptr_t address) {
    return *reinterpret_cast<OpenMM::Context*>(address);
}

py::list bindingsOf(const std::vector<TorchOpForceImpl*>& instances) {
    py::list bindings;
    for (TorchOpForceImpl* instance : instances)
        bindings.append(toPython(instance->getKernel().getOperator().getBinding()));
    return bindings;
}

/** A TorchOpActivity that lasts for one `with` block. */
struct ActivityBlock {
    TorchOpActivity::Kind kind;
    uintptr_t integrator;
    std::unique_ptr<TorchOpActivity> activity;

    void enter() {
        activity = std::make_unique<TorchOpActivity>(
            kind, reinterpret_cast<OpenMM::Integrator*>(integrator));
    }
    void exit(const py::args&) {
        std::unique_ptr<TorchOpActivity> ending = std::move(activity);
        if (!ending->deferredChecks.empty()) {
            py::gil_scoped_release release;
            ending->settle();
        }
    }
};

/** A TextLocale that lasts for one `with` block. */
struct TextLocaleBlock {
    std::optional<TextLocale> locale;
};

/** A pointer to a force that knows when the force is gone. */
struct ForceHandle {
    TorchOpForce* force;
    std::weak_ptr<void> lifetime;

    TorchOpForce* get() const {
        if (lifetime.expired())
            throw OpenMM::OpenMMException("This TorchOpForce has been deleted by the System that "
                                          "owned it. Keep the System, or make a new force");
        return force;
    }
};

template <class Number>
using Array = py::array_t<Number, py::array::c_style | py::array::forcecast>;

template <class Number>
std::vector<Number> flatten(const Array<Number>& array) {
    return {array.data(), array.data() + array.size()};
}

template <class Number>
py::list toArrays(const Operator& op, const std::vector<double>& numbers) {
    py::list arrays;
    for (const Input& input : op.inputs.list()) {
        Array<Number> array(input.shape);
        const double* first = numbers.data() + input.begin;
        std::transform(first, first + array.size(), array.mutable_data(),
                       [unit = op.getUnit(input)](double number) { return number / unit; });
        arrays.append(array);
    }
    return arrays;
}

/** What a binding's operator would be passed at this moment, as new arrays. */
py::list readInputs(uintptr_t context, py::handle binding) {
    for (TorchOpForceImpl* instance : findInstances(asContext(context))) {
        Operator& op = instance->getKernel().getOperator();
        if (!toPython(op.getBinding()).is(binding))
            continue;
        std::vector<double> numbers;
        {
            py::gil_scoped_release release;
            numbers = instance->getKernel().readInputs(implOf(asContext(context)));
        }
        return op.getConvention().doublePrecision ? toArrays<double>(op, numbers)
                                                  : toArrays<float>(op, numbers);
    }
    throw OpenMM::OpenMMException("TorchOpForce: the model is not in this Context");
}

void defineValues(py::module_& module) {
    using P = PerParticleParameter;
    py::class_<P>(module, "PerParticleParameter")
        .def(py::init([](const std::string& name, int type, const Array<double>& values) {
            std::vector<int64_t> shape(values.shape(), values.shape() + values.ndim());
            return P{name, static_cast<P::Type>(type), shape, flatten(values)};
        }))
        .def_readonly("name", &P::name)
        .def_property_readonly("type", [](const P& p) { return static_cast<int>(p.type); })
        .def_property_readonly("values",
                               [](const P& p) { return Array<double>(p.shape, p.values.data()); });
    using E = Environment;
    py::class_<E>(module, "Environment")
        .def(py::init([](std::vector<int> particles, const Array<double>& charges, double cutoff) {
            return E{std::move(particles), flatten(charges), cutoff};
        }))
        .def_readonly("particles", &E::particles)
        .def_property_readonly(
            "charges", [](const E& e) { return Array<double>(e.charges.size(), e.charges.data()); })
        .def_readonly("cutoff", &E::cutoff);
}

void defineForce(py::module_& module) {
    using F = TorchOpForce;
    py::class_<F, std::unique_ptr<F, py::nodelete>>(module, "Force")
        .def("getOperatorName", &F::getOperatorName)
        .def("usesPeriodicBoundaryConditions", &F::usesPeriodicBoundaryConditions)
        .def("setUsesPeriodicBoundaryConditions", &F::setUsesPeriodicBoundaryConditions)
        .def("getParticles", &F::getParticles)
        .def("setParticles", &F::setParticles)
        .def("addGlobalParameter", &F::addGlobalParameter)
        .def("getNumGlobalParameters", &F::getNumGlobalParameters)
        .def("getGlobalParameterName", &F::getGlobalParameterName)
        .def("setGlobalParameterName", &F::setGlobalParameterName)
        .def("getGlobalParameterDefaultValue", &F::getGlobalParameterDefaultValue)
        .def("setGlobalParameterDefaultValue", &F::setGlobalParameterDefaultValue)
        .def("addEnergyParameterDerivative", &F::addEnergyParameterDerivative)
        .def("getNumEnergyParameterDerivatives", &F::getNumEnergyParameterDerivatives)
        .def("getEnergyParameterDerivativeName", &F::getEnergyParameterDerivativeName)
        .def("getScaleParameter", &F::getScaleParameter)
        .def("setScaleParameter", &F::setScaleParameter)
        .def("addPerParticleParameter", &F::addPerParticleParameter)
        .def("setPerParticleParameter", &F::setPerParticleParameter)
        .def("getNumPerParticleParameters", &F::getNumPerParticleParameters)
        .def("getPerParticleParameter", &F::getPerParticleParameter)
        .def("getPerParticleParameterIndex", &F::getPerParticleParameterIndex)
        .def("getEnvironment", &F::getEnvironment)
        .def("setEnvironment", &F::setEnvironment)
        .def("getEmbedModel", &F::getEmbedModel)
        .def("setEmbedModel", &F::setEmbedModel)
        .def("getOwnModel", [](const F& force) { return toPython(force.getOwnModel()); })
        .def("setOwnModel", [](F& force, py::object model) { force.setOwnModel(toModel(model)); })
        .def("updateParametersInContext",
             [](F& force, uintptr_t context) {
                 force.updateParametersInContext(asContext(context));
             })
        .def("getBindings", [](const F& force, uintptr_t context) {
            return bindingsOf(findInstances(asContext(context), force));
        });
    py::class_<ForceHandle>(module, "ForceHandle")
        .def("get", &ForceHandle::get, py::return_value_policy::reference)
        .def("is_alive", [](const ForceHandle& handle) { return !handle.lifetime.expired(); });
    module.def("handle_of", [](uintptr_t address) -> std::optional<ForceHandle> {
        if (auto* force = dynamic_cast<F*>(reinterpret_cast<OpenMM::Force*>(address)))
            return ForceHandle{force, force->getLifetime()};
        return std::nullopt;
    });
}

} // namespace

PYBIND11_MODULE(_native, module) {
    py::register_local_exception_translator([](std::exception_ptr thrown) {
        try {
            std::rethrow_exception(thrown);
        } catch (const OpenMM::OpenMMException& error) {
            py::set_error(py::module_::import("openmm").attr("OpenMMException"), error.what());
        }
    });
    defineValues(module);
    defineForce(module);
    py::enum_<TorchOpActivity::Kind>(module, "Kind")
        .value("PLAIN", TorchOpActivity::Plain)
        .value("STEPPING", TorchOpActivity::Stepping)
        .value("MINIMIZING", TorchOpActivity::Minimizing)
        .value("BUILDING", TorchOpActivity::Building)
        .value("COPYING", TorchOpActivity::Copying);
    py::class_<ActivityBlock>(module, "Activity")
        .def(py::init([](TorchOpActivity::Kind kind, uintptr_t integrator) {
                 return ActivityBlock{kind, integrator, nullptr};
             }),
             py::arg("kind"), py::arg("integrator") = 0)
        .def("__enter__", &ActivityBlock::enter)
        .def("__exit__", &ActivityBlock::exit);
    module.def("is_minimizing",
               [] { return TorchOpActivity::current().kind == TorchOpActivity::Minimizing; });
    module.def("bindings_in",
               [](uintptr_t context) { return bindingsOf(findInstances(asContext(context))); });
    module.def("read_inputs", &readInputs);
    module.def("holds_force", [](uintptr_t system) {
        return holdsTorchOpForce(*reinterpret_cast<OpenMM::System*>(system));
    });
    module.def("rehearse_reinitialize",
               [](uintptr_t context) { rehearseReinitialize(asContext(context)); });
    py::class_<TextLocaleBlock>(module, "TextLocale")
        .def(py::init())
        .def("__enter__", [](TextLocaleBlock& block) { block.locale.emplace(); })
        .def("__exit__", [](TextLocaleBlock& block, const py::args&) { block.locale.reset(); });
    module.def("shield", &shield);
    module.def("install_host", &installPythonHost);
}
