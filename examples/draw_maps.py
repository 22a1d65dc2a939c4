"""Draws a made-up person beside some of their colour-texture maps. usage: python draw_maps.py PICTURE"""

import sys

from matplotlib.figure import Figure

import ppmn_fast
from ppmn_fast.data.synthetic import draw_person

person = draw_person(7, "east", 0)
(maps,) = ppmn_fast.functional.color_texture_maps(ppmn_fast.read_pictures([person]))

figure = Figure((9, 2.7), layout="constrained")
first, *panels = figure.subplots(1, 8)
first.imshow(person)
first.set(title="picture", xticks=[], yticks=[])
for number, name in enumerate(["red", "green", "blue", "hue", "saturation", "value", "texture"]):
    bins = maps[8 * number :] if name == "texture" else maps[8 * number : 8 * number + 8]
    busiest = bins[:, 8:24, 6:14].sum((1, 2)).argmax()  # on the torso
    panels[number].imshow(bins[busiest].numpy(), cmap="gray", vmin=0, vmax=1)
    panels[number].set(title=f"{name}\nbin {busiest}", xticks=[], yticks=[])
figure.savefig(sys.argv[1], dpi=90)
