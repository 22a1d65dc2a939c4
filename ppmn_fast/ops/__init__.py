"""A file for each op: its reference, its torch.library registration and its choice of back end."""

from ppmn_fast.ops import color_texture_maps, fuse_pairs, max_pool, norm_pool, pyramid_conv2d  # noqa: F401  (each adds itself to OPS)
