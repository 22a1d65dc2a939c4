"""Drop-in torch.nn modules, and the packed leaves that freezing swaps in."""

from ppmn_fast.nn.color_texture_maps import ColorTextureMaps
from ppmn_fast.nn.pyramid_conv2d import PyramidConv2d
from ppmn_fast.nn.pyramid_matching import PyramidMatching

__all__ = ["ColorTextureMaps", "PyramidConv2d", "PyramidMatching"]
