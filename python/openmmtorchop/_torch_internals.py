"""Every use of torch's private API, in one place."""

import contextlib
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast
from unittest import mock

import torch

from ._quiet import quiet

# torch keeps the state of a trace, and of loading an exported program, for the whole process.
tracing_lock = threading.RLock()


class MissingInternal(Exception):
    """This release of torch lacks a private name that the package patches."""


def _owner_of(module: str, path: str) -> Any:
    """Give what holds the last name of a dotted path. Setting a stale name would go unnoticed."""
    try:
        owner = importlib.import_module(module)
        for name in path.split("."):
            holder, owner = owner, getattr(owner, name)
    except (AttributeError, ModuleNotFoundError) as error:
        raise MissingInternal(
            f"torch {torch.__version__} has no {module}.{path}, which openmm-torchop patches "
            f"({error}). Upgrade openmm-torchop, or install an older torch"
        ) from None
    return holder


def uncompiled(model: Any) -> Any:
    """Return what `torch.compile` was called on, or the argument if it is no such result."""
    while True:
        if isinstance(model, torch.nn.Module) and type(model).__name__ == "OptimizedModule":
            model = model._orig_mod
        elif inspect.isfunction(model) and _is_compile_wrapper(model):
            model = vars(model)["_torchdynamo_orig_callable"]
        else:
            return model


def _is_compile_wrapper(function: Any) -> bool:
    # functools.wraps copies the attribute to other wrappers, so the code's origin decides.
    return "_torchdynamo_orig_callable" in vars(function) and (
        "_dynamo" in function.__code__.co_filename
    )


def forget_compiled_call(module: torch.nn.Module) -> None:
    """Undo `module.compile()` on a copy, where it would still call the original."""
    _owner_of("torch.nn", "Module._compiled_call_impl")
    vars(module).pop("_compiled_call_impl", None)


def operator_name(model: Any) -> str | None:
    """Give `namespace::name[.overload]` for a member of `torch.ops`, and None for all else."""
    if isinstance(model, torch._ops.OpOverload):
        return model.name()
    if isinstance(model, torch._ops.OpOverloadPacket):
        return str(model._qualified_op_name)
    return None


def schema_of(model: Any) -> torch.FunctionSchema | None:
    """Give the schema of an operator or of TorchScript code."""
    if isinstance(model, torch.library.CustomOpDef):
        model = model._opoverload
    if isinstance(model, torch._ops.OpOverloadPacket):
        model = getattr(model, model.overloads()[0])
    if isinstance(model, torch._ops.OpOverload):
        return model._schema
    if isinstance(model, torch.jit.ScriptModule):
        model = model.forward
    if isinstance(model, torch.ScriptMethod | torch.jit.ScriptFunction):
        return cast(torch.FunctionSchema, model.schema)
    return None


def load_script(file: Any, device: torch.device | None) -> Any:
    """Load TorchScript. From torch 2.16 on, `torch.jit.load` is no longer public."""
    from torch.jit._serialization import load

    with quiet():
        return load(file, map_location=device)


def script_attributes(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """Give a TorchScript module's own attributes, which live in C++, less its submodules."""
    values = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    return {k: v for k, v in values if not isinstance(v, torch._C.ScriptModule)}


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Tell a tensor whose elements lie at its address from a sparse, fake or wrapping one."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    # Forward-mode gradients use zeros that have no memory.
    is_plain = is_plain and not tensor._is_zerotensor()
    return is_plain and not (torch.nn.parameter.is_lazy(tensor) or tensor._python_dispatch)  # type: ignore[attr-defined]


def version_of(tensor: torch.Tensor) -> int:
    """Count the operators that have written to a tensor."""
    return 0 if tensor.is_inference() else tensor._version


def operator_names() -> list[str]:
    return list(torch._C._dispatch_get_all_op_names())


def destroy(library: torch.library.Library) -> None:
    """Take a library's operators out of the dispatcher."""
    library._destroy()


def exported_keywords(model: Any) -> set[str]:
    """Name the arguments that an exported module accepts only by keyword."""
    spec = getattr(model, "_in_spec", None)
    return set() if spec is None else set(spec.unflatten([None] * spec.num_leaves)[1])


def exported_examples(model: Any) -> list[torch.Tensor]:
    """Give the fake inputs of what `ExportedProgram.module()` returned, and none for all else."""
    if not isinstance(model, torch.fx.GraphModule) or not hasattr(model, "range_constraints"):
        return []
    return [node.meta["val"] for node in model.graph.find_nodes(op="placeholder")]


def reexport(model: Any) -> torch.export.ExportedProgram:
    """Turn such a module, which can be neither pickled nor moved, back into a program."""
    examples = exported_examples(model)
    if any(isinstance(size, torch.SymInt) for example in examples for size in example.shape):
        raise TypeError("with dynamic shapes, register the ExportedProgram and not its module()")
    tensors = [torch.zeros(e.shape, dtype=e.dtype, device=e.device) for e in examples]
    with tracing_lock:
        return torch.export.export(model, *model._in_spec.unflatten(tensors))


def callable_of(model: Any) -> Any:
    """Give an exported program's module, or the argument if it is no such program."""
    if not isinstance(model, torch.export.ExportedProgram):
        return model
    with tracing_lock:
        return model.module()


def name_for_export(named_tuple: type, name: str) -> None:
    """`torch.export.save` refuses a named tuple that has no serialized name."""
    torch.utils._pytree._register_namedtuple(named_tuple, serialized_type_name=name)


def trace(
    function: Callable[..., Any],
    tensors: list[torch.Tensor],
    rules: dict[Any, Callable[..., Any]] | None = None,
    *,
    symbolic: bool,
) -> Any:
    """Record the operators that a function runs, those of autograd included, as a GraphModule.

    The tensors are fake, so code that reads their values fails here instead of being frozen.
    `rules` are traced in place of their operators.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    with seen_as_compiling(), torch.jit.optimized_execution(False):
        mode: Any = "symbolic" if symbolic else "fake"
        return make_fx(function, rules, tracing_mode=mode, _allow_non_fake_inputs=True)(*tensors)


def current_tracer() -> Any:
    """Give what is recording: it has the `graph` so far, and the `root` that holds its tensors."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return getattr(get_proxy_mode(), "tracer", None)


def node_of(tensor: torch.Tensor) -> torch.fx.Node:
    """Give a node of the current trace that stands for a tensor, be that fake or real."""
    from torch.fx.experimental.proxy_tensor import get_proxy_slot

    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and has_plain_memory(tensor):
        # A trace refuses every operator on a subclass, so the graph cannot have written to it.
        with outside_trace():
            tensor = tensor.as_subclass(torch.Tensor)
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False):
        view = torch.ops.aten.alias.default(tensor)
    # A transform such as torch.func.grad wraps its tensors, and the tracer knows the inner ones.
    while torch._C._functorch.is_gradtrackingtensor(view):
        view = torch._C._functorch.get_unwrapped(view)
    return cast(torch.fx.Node, get_proxy_slot(view, current_tracer()).proxy.node)


def set_traced_data(tensor: torch.Tensor, value: Any) -> bool:
    """Do `tensor.data = value`, so that the trace follows, or tell that it could not.

    A trace holds on to a real tensor, and to the value of a fake one that it takes for a constant.
    """
    from torch._subclasses import FakeTensor
    from torch.fx.experimental.proxy_tensor import get_proxy_slot, set_proxy_slot

    if not all(isinstance(t, FakeTensor) and t.constant is None for t in (tensor, value)):
        return False
    if (tensor.shape, tensor.dtype, tensor.device) != (value.shape, value.dtype, value.device):
        return False
    tensor.data = value = value.detach()
    set_proxy_slot(tensor, current_tracer(), get_proxy_slot(value, current_tracer()))
    return True


def are_modes_hidden() -> bool:
    """Tell whether operators pass a trace by, as they do while torch makes a tensor of a list."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


@contextlib.contextmanager
def outside_trace() -> Iterator[None]:
    """Compute with real tensors in the middle of a trace."""
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        as_traced(),
    ):
        yield


def symbols_of(example: Any) -> set[Any]:
    """Give the symbols in a traced size, or in a fake tensor's sizes."""
    from torch.fx.experimental.symbolic_shapes import free_symbols

    return set(free_symbols(example))


def value_errors() -> tuple[type[Exception], ...]:
    """Give the errors with which a trace says that it would need a tensor's values."""
    from torch._subclasses import fake_tensor
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    shapes = fake_tensor.DynamicOutputShapeException
    return GuardOnDataDependentSymNode, fake_tensor.DataDependentOutputException, shapes


def seen_as_compiling() -> contextlib.AbstractContextManager[Any]:
    """Make `torch.compiler.is_compiling()` true, which it is for all threads or none.

    Libraries then skip their checks on values. And without it, what `torch.compile` made refuses
    to run in any thread whenever the compiler traces something.
    """
    if hasattr(torch.compiler, "_compile_session_context"):
        return torch.compiler._compile_session_context()
    compiler = _owner_of("torch.compiler", "_is_compiling_flag")
    return mock.patch.object(compiler, "_is_compiling_flag", True)


def compiler_settings(threads: int) -> dict[str, Any]:
    """Give inductor's options for code that runs on so many threads where it runs on the CPU."""
    # On a GPU, torch 2.11 can read a padded buffer with strides that it has since changed.
    return {"cpp.threads": threads, "comprehensive_padding": False}


def compile_graph(
    graph: torch.fx.GraphModule, inputs: list[torch.Tensor], *, symbolic: bool
) -> Callable[..., Any]:
    """Compile a traced graph, which is used up, to run `as_traced` on inputs of this layout."""
    # Code that is left to follow the thread count overruns its buffers when the count rises. A
    # subgraph's indices are unchecked, and on several threads a bad one would end the process.
    has_subgraphs = bool(graph.graph.find_nodes(op="get_attr"))
    settings = compiler_settings(1 if has_subgraphs else torch.get_num_threads())
    if symbolic:
        return torch.compile(graph, fullgraph=True, dynamic=False, options=settings)
    # With fixed shapes dynamo has nothing to add, and would take seconds at every start.
    from torch._inductor.compile_fx import compile_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    # The caches on disk serve only code that is compiled within a shape environment.
    mode = torch._subclasses.FakeTensorMode(shape_env=ShapeEnv())
    with as_traced(), torch._guards.tracing(torch._guards.TracingContext(mode)):
        code = compile_fx(graph, inputs, config_patches=settings, ignore_shape_env=True)
    return cast(Callable[..., Any], code)


@contextlib.contextmanager
def as_traced() -> Iterator[None]:
    """A traced graph holds its gradient and its casts. Its code would misread any other dtype."""
    with torch.no_grad(), torch._C._DisableAutocast():
        yield


def cached_by_default_dtype() -> contextlib.AbstractContextManager[Any]:
    """The disk caches of torch 2.10 and 2.11 would serve code written for another default."""
    config = _owner_of("torch.compiler.config", "cache_key_tag")
    tag = f"{config.cache_key_tag}{torch.get_default_dtype()}"
    return cast(contextlib.AbstractContextManager[Any], config.patch(cache_key_tag=tag))


def tuning_as_replayed() -> contextlib.AbstractContextManager[Any]:
    """Have inductor choose each kernel's block sizes by how it runs in a replay.

    Its own timer empties the GPU's cache and counts the host's delay in launching. For kernels of a
    few microseconds that is mostly noise, and a bad choice stays in the cache on disk.
    """
    timer = _owner_of("torch._inductor.runtime.benchmarking", "benchmarker.benchmark_gpu")
    return mock.patch.object(timer, "benchmark_gpu", _milliseconds_queued)


def _milliseconds_queued(launch: Callable[[], Any], *options: Any, **keywords: Any) -> float:
    rounds, launches, cycles = 4, 8, 4_000_000
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(rounds)]
    for start, end in spans:
        # The GPU idles while the host queues the launches.
        torch.cuda._sleep(cycles)
        start.record()
        for _ in range(launches):
            launch()
        end.record()
    end.synchronize()
    return float(min(start.elapsed_time(end) for start, end in spans)) / launches


def observing_operators(see: Callable[..., None]) -> contextlib.AbstractContextManager[Any]:
    """Show `see` each operator that this thread runs, with its arguments and its keywords."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Observer(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if isinstance(func, torch._ops.OpOverload):
                see(func, args, kwargs or {})
            return func(*args, **kwargs or {})

    return Observer()


def mark_dynamic(tensor: torch.Tensor, dimension: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


@contextlib.contextmanager
def forbid_recompiling() -> Iterator[None]:
    with _owner_of("torch._dynamo.config", "error_on_recompile").patch(error_on_recompile=True):
        yield


def abandon_pool(device: torch.device, pool: Any) -> None:
    """Tell the allocator that a capture is over. torch omits this when the capture is invalid."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def packaged_module(name: str) -> Any:
    """Give the module of that name if a `torch.package` importer made it, and else None."""
    return torch.package.package_importer._package_imported_modules.get(name)
