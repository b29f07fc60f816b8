from __future__ import annotations

import onnx

from loopwright.models import operators as ops
from loopwright.models.onnx.nodes import CONVERTERS as C
from loopwright.models.onnx.nodes import known, type_name

for k, f in dict(
    Add=ops.add,
    Sub=ops.subtract,
    Mul=ops.multiply,
    Div=ops.divide,
    Sqrt=ops.sqrt,
    Erf=ops.erf,
    Tanh=ops.tanh,
    Relu=ops.relu,
    MatMul=ops.matmul,
    IsNaN=ops.isnan,
    Where=ops.where,
    Pow=ops.power,
    Identity=lambda x: x,
).items():
    C[k] = lambda n, *a, f=f: f(*a)
C["Constant"] = lambda n: n.builder.constant(onnx.numpy_helper.to_array(n.get("value")))
C["Shape"] = lambda n, x: n.builder.constant(list(x.shape), "int64")
C["Gather"] = lambda n, x, i: ops.take(x, i, n.get("axis", 0))
C["Unsqueeze"] = lambda n, x, a=None: ops.unsqueeze(x, *(known(a) if a else n.get("axes")))
C["Concat"] = lambda n, *x: ops.concat(x, n.get("axis"))
C["Reshape"] = lambda n, x, s: ops.reshape(x, [x.shape[i] if e == 0 else e for i, e in enumerate(known(s))])
C["Transpose"] = lambda n, x: ops.transpose(x, n.get("perm"))
C["ReduceMean"] = lambda n, x: ops.mean(x, n.get("axes"), bool(n.get("keepdims", 1)))
C["Softmax"] = lambda n, x: ops.softmax(x, n.get("axis", -1))
C["Cast"] = lambda n, x: ops.cast(x, type_name(n.get("to")))
C["Slice"] = lambda n, x, s, e, a, t=None: ops.narrow(
    x, known(a)[0], known(s)[0], n.builder.sizes.minimum(known(e)[0], x.shape[known(a)[0]]) - known(s)[0]
)
C["Conv"] = lambda n, x, w, b=None: ops.conv(
    x, w, b, strides=n.get("strides"), padding=n.get("pads")[:2], groups=n.get("group")
)
C["MaxPool"] = lambda n, x: ops.max_pool(x, n.get("kernel_shape"), strides=n.get("strides"), padding=n.get("pads")[:2])
C["GlobalAveragePool"] = lambda n, x: ops.mean(x, range(2, x.ndim), True)
C["Flatten"] = lambda n, x: ops.reshape(x, (x.shape[0], -1))
C["Gemm"] = lambda n, a, b, c: ops.add(ops.matmul(a, ops.transpose(b, (1, 0)) if n.get("transB") else b), c)
C["LayerNormalization"] = lambda n, x, w, b: ops.layer_norm(x, w, b, -1, n.get("epsilon"))
C["Split"] = lambda n, x: ops.split(x, n.get("axis"), [x.shape[n.get("axis")] // n.outputs] * n.outputs)
