"""Makes machine code only for the functions that Python calls, which shortens a first run.

Numba optimises each function that a kernel calls and generates its machine code, and then does both again inside the
kernel. Here such a function stays as LLVM's intermediate code, until something asks for its address.
"""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from llvmlite import binding
from numba.core import codegen, registry, runtime

_waiting: dict[str, object] = {}  # the environments of functions that have no machine code yet


class _LazyLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    _has_machine_code = False

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        if not self._has_machine_code:
            if not any(function.name == name for function in self.get_defined_functions()):
                return 0
            self._shared_module, self._has_machine_code = None, True
            super()._optimize_final_module()
            super()._finalize_final_module()
        return int(super().get_pointer_to_function(name))

    def _optimize_functions(self, module: Any) -> None:
        """Only tidies each function up. Numba would optimise it in full, which the final module does again."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes = binding.create_new_function_pass_manager()
                passes.add_sroa_pass()
                passes.add_simplify_cfg_pass()
                passes.add_instruction_combine_pass()
                passes.add_refprune_pass()
                passes.run(function, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        """`get_pointer_to_function` does this."""

    def _finalize_final_module(self) -> None:
        self._finalized = True

    @classmethod
    def _unserialize(cls, generator: Any, state: Any) -> Any:
        with _libraries_of(generator, codegen.JITCodeLibrary):
            return codegen.JITCodeLibrary._unserialize(generator, state)


@contextlib.contextmanager
def _libraries_of(generator: Any, kind: type) -> Iterator[None]:
    earlier, generator._library_class = generator._library_class, kind
    try:
        yield
    finally:
        generator._library_class = earlier


@contextlib.contextmanager
def lazily() -> Iterator[None]:
    """Use it around a compilation, while holding Numba's compiler lock."""
    context = registry.cpu_target.target_context
    runtime.rtsys.initialize(context)  # All compiled code refers to this library, so it needs its machine code.
    generator, was_collecting = context.codegen(), gc.isenabled()
    set_env = generator.set_env

    def set_env_once_compiled(name: str, environment: object) -> None:
        """A function finds Python's objects through a variable, which exists only once it is part of machine code."""
        _waiting[name] = environment
        for each in [each for each in _waiting if generator._engine.is_symbol_defined(each)]:
            type(generator).set_env(generator, each, _waiting.pop(each))

    generator.set_env = set_env_once_compiled
    gc.disable()  # The compiler makes so many objects that collecting takes a fifth of its time.
    try:
        with _libraries_of(generator, _LazyLibrary):
            yield
    finally:
        generator.set_env = set_env
        if was_collecting:
            gc.enable()
