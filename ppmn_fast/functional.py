"""The ops as plain functions."""

from ppmn_fast.ops.color_texture_maps import color_texture_maps
from ppmn_fast.ops.pyramid_conv2d import pyramid_conv2d

__all__ = ["color_texture_maps", "pyramid_conv2d"]
