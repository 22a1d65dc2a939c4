"""Names the people in a video as they come and go. usage: python follow_people.py MODEL VIDEO"""

import sys

import cv2

import ppmn_fast

gallery, video = ppmn_fast.Gallery(ppmn_fast.load(sys.argv[1])), cv2.VideoCapture(sys.argv[2])
background = cv2.createBackgroundSubtractorMOG2()


def detect(frame: cv2.typing.MatLike) -> list[tuple[int, int, int, int]]:
    """Upright things that move, as x1, y1, x2, y2. Put any detector in its place."""
    blobs = cv2.connectedComponentsWithStats((background.apply(frame) == 255).astype("uint8"))[2][1:]
    return [(x, y, x + w, y + h) for x, y, w, h, area in blobs.tolist() if area > 800 and h > 1.7 * w]


while (frame := video.read()[1]) is not None:
    boxes, in_view = detect(frame), set()
    crops = ppmn_fast.crop(frame, boxes, bgr=True)
    for number, (name, score) in enumerate(gallery.identify(crops)):
        if name is None or name in in_view:  # nobody is in two places at once
            name = f"person {len(gallery) + 1}"
            gallery.add(name, crops[number : number + 1])
        in_view.add(name)
        print(f"frame {video.get(cv2.CAP_PROP_POS_FRAMES):.0f}: {name} at {boxes[number]} ({score:+.1f})")
