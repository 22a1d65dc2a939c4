"""The size of the pictures that a model reads, and of the maps that its trunks make of them."""

HEIGHT, WIDTH = 160, 80
MAP_HEIGHT, MAP_WIDTH = 10, 5
