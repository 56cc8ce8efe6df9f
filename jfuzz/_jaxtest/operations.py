"""What programs are made of.

A signature reads `T:ab T:b -> T:a`: the dtype and shape of each operand, then of the result.

- Dtypes: `T` is one of the operation's `dtypes`, `U` and `F` are any dtype and any float,
  `P` is what `T` and `U` promote to, `b` is bool and `i` is int32.
- Shapes: `a` and `b` are the sizes M and N in either order, a digit is itself, `*` is any shape,
  and `~` is one that broadcasts to `*`.

In a template, {0} is an operand, $T $U $F $a $b are as above, $k is a number and $f $g are
functions from the type of the first operand to itself.

Nothing here has a result that XLA leaves to the implementation, such as a cast out of range, an
integer division by zero or two writes to one element.
"""

from __future__ import annotations

import dataclasses

FLOATS = ("float32", "float64", "float16", "bfloat16")
SIGNED = ("int32", "int8", "int64")
INTEGERS = (*SIGNED, "uint8", "uint32")
NUMBERS = (*FLOATS, *INTEGERS)
BITS = (*INTEGERS, "bool")
ANY = (*NUMBERS, "bool")


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str
    family: str
    template: str
    signature: str
    dtypes: tuple[str, ...]


OPERATIONS: list[Operation] = []
FAMILY_WEIGHTS = {
    "arithmetic": 7, "math": 4, "logic": 3, "cast": 2, "reduction": 3, "product": 2,
    "shape": 3, "indexing": 3, "control": 1.3,
}  # fmt: skip
WITHOUT_REVERSE_MODE = {"while_loop"}


def _add(family: str, signature: str, dtypes: tuple[str, ...], **templates: str) -> None:
    OPERATIONS.extend(Operation(n, family, t, signature, dtypes) for n, t in templates.items())


def _calls(names: str, template: str) -> dict[str, str]:
    """`template` for each name, which stands in for the @."""
    return {name: template.replace("@", name) for name in names.split()}


_SAME, _BINARY = "T:* -> T:*", "T:* T:~ -> T:*"
# fmt: off
_add("arithmetic", _BINARY, NUMBERS, add="{0} + {1}", subtract="{0} - {1}", multiply="{0} * {1}",
     **_calls("maximum minimum", "jnp.@({0}, {1})"))
_add("arithmetic", "T:* T:* -> T:*", NUMBERS, add="{0} + {1}", multiply="{0} * {1}")
_add("arithmetic", "T:* U:~ -> P:*", FLOATS, add="{1} + {0}", multiply="{0} * {1}")
_add("arithmetic", _BINARY, FLOATS, divide="{0} / {1}", remainder="{0} % {1}")
_add("arithmetic", _SAME, NUMBERS, add="{0} + $k", subtract="$k - {0}", multiply="{0} * $k",
     negative="-{0}", abs="abs({0})", square="{0} ** 2", cube="{0} ** 3", sign="jnp.sign({0})",
     clip="jnp.clip({0}, $k, 5)")
_add("arithmetic", _SAME, FLOATS, divide="{0} / 3", reciprocal="1 / {0}")
_add("arithmetic", _BINARY, INTEGERS, floor_divide="{0} // (({1} & 7) + 1)",
     remainder="{0} % (({1} & 7) + 1)")
_add("arithmetic", _SAME, INTEGERS, floor_divide="{0} // 4", remainder="{0} % 3")
_add("arithmetic", _SAME, SIGNED, floor_divide="{0} // -2", remainder="jnp.fmod({0}, 4)")

_add("math", _SAME, FLOATS,
     **_calls("exp expm1 log1p sqrt cbrt sin cos tan tanh sinh arctan arcsinh floor ceil round",
              "jnp.@({0})"),
     **_calls("sigmoid softplus relu gelu", "jax.nn.@({0})"), erf="lax.erf({0})",
     log="jnp.log({0})", rsqrt="lax.rsqrt(abs({0}) + 0.5)", arcsin="jnp.arcsin(jnp.tanh({0}) / 2)",
     power="abs({0}) ** 1.5", lgamma="lax.lgamma(abs({0}) + 0.5)")
_add("math", _SAME, FLOATS, log="jnp.log(abs({0}))", sqrt="jnp.sqrt(abs({0}))", exp="jnp.exp(-{0})")
_add("math", _BINARY, FLOATS, power="abs({0}) ** {1}",
     **_calls("arctan2 logaddexp hypot", "jnp.@({0}, {1})"))

_add("logic", "T:* T:~ -> b:*", NUMBERS, less="{0} < {1}", greater_equal="{0} >= {1}",
     equal="{0} == {1}")
_add("logic", "T:* -> b:*", NUMBERS, greater="{0} > $k", not_equal="{0} != $k")
_add("logic", "b:* T:* T:~ -> T:*", ANY, where="jnp.where({0}, {1}, {2})")
_add("logic", "T:* b:~ -> T:*", NUMBERS, where="jnp.where({1}, $k, {0})")
_add("logic", _BINARY, NUMBERS, where="jnp.where({0} > {1}, {0}, -{1})")
_add("logic", _BINARY, BITS, bitwise_and="{0} & {1}", bitwise_or="{0} | {1}",
     bitwise_xor="{0} ^ {1}")
_add("logic", _SAME, BITS, invert="~{0}")
_add("logic", _BINARY, INTEGERS, left_shift="{0} << ({1} & 7)", right_shift="{0} >> ({1} & 7)")
_add("logic", _SAME, INTEGERS, **_calls("population_count clz", "lax.@({0})"))

_add("cast", "T:* -> F:*", ANY, astype="{0}.astype('$F')")
_add("cast", "T:* -> U:*", BITS, astype="{0}.astype('$U')")
_add("cast", "T:* -> U:*", FLOATS, astype="jnp.clip({0}, 0, 100).astype('$U')")
_add("cast", "T:* -> i:*", FLOATS, astype="jnp.clip({0}, -100, 100).astype('int32')")
_add("cast", "T:* F:~ -> F:*", FLOATS, astype="{0}.astype('$F') * {1}")

for _axis, _in, _out in [(None, "*", ""), (1, "ab", "a"), (0, "ab", "b"), (0, "2ab", "ab"),
                         ((0, 2), "2ab", "a"), ("1, keepdims=True", "ab", "a1")]:
    _reduces, _of = f"T:{_in} -> T:{_out}", f"({{0}}, axis={_axis}"
    _add("reduction", _reduces, NUMBERS, **_calls("sum prod", f"jnp.@{_of}, dtype='$T')"),
         **_calls("max min", f"jnp.@{_of})"))
    _add("reduction", _reduces, FLOATS, **_calls("sum mean var", f"jnp.@{_of})"),
         logsumexp=f"jax.nn.logsumexp{_of})")
    _add("reduction", f"T:{_in} -> b:{_out}", BITS, **_calls("any all", f"jnp.@{_of})"))
    if not isinstance(_axis, tuple):
        _add("reduction", f"T:{_in} -> i:{_out}", NUMBERS,
             **_calls("argmax argmin", f"jnp.@{_of}).astype('int32')"))
for _axis, _in in [(0, "a"), (0, "ab"), (1, "ab"), (1, "2ab")]:
    _along, _of = f"T:{_in} -> T:{_in}", f"({{0}}, axis={_axis}"
    _add("reduction", _along, NUMBERS, cumsum=f"lax.cumsum{_of})", sort=f"jnp.sort{_of})")
    _add("reduction", _along, FLOATS, **_calls("softmax log_softmax", f"jax.nn.@{_of})"))
    _add("reduction", _along, INTEGERS, cummax=f"lax.cummax{_of}, reverse=True)")
    _add("reduction", f"T:{_in} -> i:{_in}", NUMBERS, argsort=f"jnp.argsort{_of}).astype('int32')")
    _add("shape", _along, ANY, flip=f"jnp.flip{_of})", roll=f"jnp.roll({{0}}, 2, {_axis})")
_add("reduction", "T:ab -> T:ab", FLOATS,
     max_pool="lax.reduce_window({0}, -jnp.inf, lax.max, (2, 2), (1, 1), 'SAME')",
     sum_pool="lax.reduce_window({0}, 0.0, lax.add, (1, 3), (1, 1), 'SAME')")

for _product in ["T:ab T:b -> T:a", "T:a T:ab -> T:b", "T:ab T:bb -> T:ab", "T:aa T:ab -> T:ab",
                 "T:ab T:ba -> T:aa", "T:a T:a -> T:", "T:2ab T:bb -> T:2ab"]:
    _add("product", _product, NUMBERS, matmul="{0} @ {1}")
_add("product", "T:ab U:bb -> P:ab", FLOATS, matmul="{0} @ {1}")
_add("product", "T:a T:b -> T:ab", NUMBERS, outer="jnp.outer({0}, {1})")
_add("product", "T:ab T:ab -> T:a", NUMBERS, einsum="jnp.einsum('ij,ij->i', {0}, {1})")
_add("product", "T:ab T:ab -> T:bb", NUMBERS, einsum="jnp.einsum('ij,ik->jk', {0}, {1})")
_add("product", "T:2ab T:2ab -> T:aa", NUMBERS, einsum="jnp.einsum('nij,nkj->ik', {0}, {1})")
_add("product", "T:2ab T:ab -> T:2ab", FLOATS,
     conv="lax.conv({0}[:, None], {1}[None, None, :2, :3], (1, 1), 'SAME')[:, 0]")
_add("product", "T:a T:b -> T:a", FLOATS, conv="jnp.convolve({0}, {1}[:2], 'same')")

_add("shape", "T:ab -> T:ba", ANY, transpose="{0}.T", reshape="{0}.reshape($b, $a)")
_add("shape", "T:2ab -> T:2ba", ANY, transpose="{0}.transpose(0, 2, 1)",
     reshape="{0}.transpose(2, 0, 1).reshape(2, $b, $a)")
_add("shape", "T:b -> T:ab", ANY, broadcast="jnp.broadcast_to({0}, ($a, $b))")
_add("shape", "T:a -> T:ab", ANY, broadcast="jnp.broadcast_to({0}[:, None], ($a, $b))")
_add("shape", "T: -> T:ab", ANY, broadcast="jnp.full(($a, $b), {0})")
_add("shape", "T:a1 -> T:ab", ANY, broadcast="jnp.tile({0}, (1, $b))")
_add("shape", "T:ab T:ab -> T:2ab", ANY, stack="jnp.stack([{0}, {1}])")
_add("shape", "T:ab T:ab -> T:ab", ANY, concatenate="jnp.concatenate([{0}[1:], {1}[:1]])")
_add("shape", "T:ab T:a -> T:ab", ANY, concatenate="jnp.hstack([{1}[:, None], {0}[:, :-1]])")
_add("shape", "T:ab -> T:ab", ANY, pad="jnp.pad({0}[1:, :-2], ((0, 1), (1, 1)))",
     tril="jnp.tril({0})", repeat="jnp.repeat({0}, 2, axis=1)[:, 1:$b + 1]")
_add("shape", "T:ab T: -> T:ab", ANY, pad="lax.pad({0}, {1}, ((1, -1, 0), (0, 1 - $b, 1)))")
_add("shape", "T:a -> T:aa", NUMBERS, diag="jnp.diag({0})")
_add("shape", "T:aa -> T:a", NUMBERS, diag="jnp.diagonal({0})")
_add("shape", "T:ab -> T:ab", NUMBERS, iota="{0} * jnp.arange($b, dtype='$T')",
     eye="{0} + jnp.eye($a, $b, dtype='$T')")

_add("indexing", "T:ab -> T:b", ANY, slice="{0}[1]")
_add("indexing", "T:ab -> T:a", ANY, slice="{0}[::-1, -1]")
_add("indexing", "T:2ab -> T:ab", ANY, slice="{0}[1]")
_add("indexing", "T:ab i: -> T:b", ANY,
     dynamic_slice="lax.dynamic_index_in_dim({0}, {1}, 0, False)")
_add("indexing", "T:a i: -> T:", ANY, dynamic_slice="{0}[{1} % $a]")
_add("indexing", "T:ab T:ab i: -> T:ab", ANY,
     dynamic_update_slice="lax.dynamic_update_slice({0}, {1}[:2, 1:], ({2}, -{2}))")
_add("indexing", "T:ab i:a -> T:ab", ANY, gather="{0}[{1} % $a]")
_add("indexing", "T:ab i:b -> T:ab", NUMBERS,
     gather="{0}.at[:, {1}].get(mode='fill', fill_value=1)")
_add("indexing", "T:a i:ab -> T:ab", ANY, gather="jnp.take({0}, {1}, mode='clip')")
_add("indexing", "T:ab i:a i:a -> T:a", ANY, gather="{0}[{1} % $a, {2} % $b]")
_add("indexing", "T:ab i:ab -> T:ab", ANY, gather="jnp.take_along_axis({0}, {1} % $b, 1)")
_add("indexing", "T:ab i: T:b -> T:ab", ANY, scatter="{0}.at[{1}].set({2}, mode='drop')")
_add("indexing", "T:ab T:a -> T:ab", ANY, scatter="{0}.at[:, 1].set({1})")
_add("indexing", "T:ab i:a T:ab -> T:ab", NUMBERS,
     scatter_add="{0}.at[{1}].add({2}, mode='drop')", scatter_max="{0}.at[{1} % $a].max({2})")
_add("indexing", "T:a i:b T:b -> T:a", NUMBERS, scatter_add="{0}.at[{1}].add({2}, mode='clip')")
_add("indexing", "T:ab -> T:a", NUMBERS, top_k="lax.top_k({0}, 2)[0][:, 1]")

_add("control", "T:* b: -> T:*", ANY, cond="lax.cond({1}, $f, $g, {0})")
_add("control", "T:* U: -> T:*", ANY, cond="lax.cond({1} > 0, $f, lambda x: x, {0})")
_add("control", "T:* i: -> T:*", ANY, switch="lax.switch({1}, [$f, lambda x: x, $g], {0})")
_add("control", _SAME, ANY, fori_loop="lax.fori_loop(0, 3, lambda i, x: $f(x), {0})",
     checkpoint="jax.checkpoint($f)({0})")
_add("control", "T:* i: -> T:*", ANY, while_loop="lax.while_loop(lambda s: s[1] > 0, "
     "lambda s: ($f(s[0]), s[1] - 1), ({0}, {1} % 4))[0]")
_add("control", "T:ab T:2ab -> T:2ab", NUMBERS,
     scan="lax.scan(lambda c, x: ($f(c) + x, c * x), {0}, {1})[1]")
_add("control", "T:b T:ab -> T:b", NUMBERS,
     scan="lax.scan(lambda c, x: ($f(c) - x, None), {0}, {1}[:3], reverse=True, unroll=2)[0]")
_add("control", "T:ab -> T:ab", ANY, map="lax.map($f, jnp.stack([{0}, {0}[::-1]]))[1]")
# fmt: on
