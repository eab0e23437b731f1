"""The functions that run on every call of a tuned function, written out for its parameters.

For `def f(x, n=1)`, a call comes to `execute(device of x or of n or "cpu", tunables, (x, n))`, and
its default key to `Key(field of x, field of n)`. Each "of" is one look-up by the argument's type.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from rudatune.decorator import default_key, first_device
from rudatune.decorator.parameters import Parameters
from rudatune.errors import TuningError
from rudatune.generated_code import compile_function
from rudatune.tuner.hit.answer import MISS
from rudatune.tuner.hit.routes import no_shortcut
from rudatune.tuner.local_tuner import is_compiling

Function = Callable[..., Any]

_CALL = """
_rt_inputs = {inputs}
if "torch._dynamo" in _rt_modules and _rt_is_compiling():
    return _rt_call_while_compiling(_rt_self, _rt_inputs)
try:
{shortcut}    return _rt_self._tuner.execute({device}, _rt_self._tunables, _rt_inputs)
except _rt_TuningError as _rt_error:
    if not _rt_self._is_nothing_working(_rt_error):
        raise
return _rt_self.__wrapped__({arguments})
"""
_SHORTCUT = """\
    _rt_hit = _rt_self._tuner._shortcuts.get(_rt_self._tunables._token, _rt_no_shortcut)
    if (_rt_result := _rt_hit(_rt_inputs, None)) is not _rt_MISS:
        return _rt_result
"""
_KEY = """
if "torch._dynamo" in _rt_modules and _rt_is_compiling():
    return _rt_Key({plain_fields}{context})
return _rt_Key({fields}{context})
"""
_DEVICE_OF = "(_rt_find := _rt_finder(_rt_type({0}), _rt_device_of)) and _rt_find({0}) or "
_FIELD_OF = "_rt_rule(_rt_type({0}), _rt_field_of)({0}), "


def _call_while_compiling(function: Any, inputs: tuple[Any, ...]) -> Any:
    from rudatune.tuner import dynamo

    return dynamo.call(function.tuner, function._device, function.tunables, inputs)


_HELPERS = {
    "modules": sys.modules,
    "is_compiling": is_compiling,
    "MISS": MISS,
    "no_shortcut": no_shortcut,
    "call_while_compiling": _call_while_compiling,
    "plain_field_of": default_key.plain_field_of,
    "type": type,
    "finder": first_device.FINDERS.get,
    "device_of": first_device.device_of,
    "rule": default_key.RULES.get,
    "field_of": default_key.field_of,
    "keyword_fields": default_key.keyword_fields,
    "TuningError": TuningError,
}


def methods(
    parameters: Parameters, name: str, has_context: bool, given_device: object, has_shortcut: bool
) -> dict[str, Function]:
    """`Tuned.__call__`, and `_request`, which gives the arguments of a tuner's methods."""
    context = f"_rt_self._context(({parameters.inputs})), " * has_context
    inputs, device = f"({parameters.inputs}{context})", parameters.each(_DEVICE_OF) + "'cpu'"
    if given_device is not None:
        device = "_rt_self._device"
    bodies = {
        "__call__": _CALL.format(
            inputs=inputs,
            device=device,
            arguments=parameters.arguments,
            shortcut=_SHORTCUT * has_shortcut,
        ),
        "_request": f"return {device}, _rt_self._tunables, {inputs}",
    }
    return {method: parameters.method(name, body, **_HELPERS) for method, body in bodies.items()}


def key_functions(
    parameters: Parameters, key: Function | None, context_fields: tuple[str, ...], context: Function
) -> tuple[Function, Function]:
    """A set's `key_fn` and `quick_key_fn`.

    They give the default key, or the author's as one field, followed by the fields of the context.
    """
    names, header, last = parameters.names, parameters.inputs, ""
    if key is None:
        fields = parameters.each(_FIELD_OF, "_rt_keyword_fields({0}, _rt_field_of), ")
        plain = parameters.each(
            "_rt_plain_field_of({0}), ", "_rt_keyword_fields({0}, _rt_plain_field_of), "
        )
    else:
        names = ("key",)
        plain = fields = f"_rt_key({parameters.arguments}), "
    if context_fields:
        last = f"*(_rt_given or _rt_context(({header}))), "
        header += "_rt_given=None"
    named = default_key.key_class((*names, *context_fields))
    body = _KEY.format(fields=fields, plain_fields=plain, context=last)
    values = _HELPERS | {"Key": named, "key": key, "context": context}
    quick = compile_function(header, f"return ({fields}{last})", values)
    return compile_function(header, body, values), quick


def spreader(parameters: Parameters) -> Function:
    """`spread(fn, *inputs)` calls `fn` with the arguments that the inputs stand for."""
    header = f"_rt_fn, {parameters.inputs}_rt_given=None"
    return compile_function(header, f"return _rt_fn({parameters.arguments})", {})
