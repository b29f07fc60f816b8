"""The converters of ONNX's operators, by family. Importing this package registers them all."""

from loopwright.models.onnx.families import (
    arithmetic,
    control,
    images,
    lookups,
    products,
    quantized,
    reductions,
    shapes,
)

__all__ = ["arithmetic", "control", "images", "lookups", "products", "quantized", "reductions", "shapes"]
