"""A record for each benchmark: its layout, protocol and published figures. The command line reads this, so no torch."""

from collections.abc import Mapping
from typing import NamedTuple


class Layout(NamedTuple):
    """An official download, as it unpacks. Patterns match a picture's path in lower case, less its extension."""

    source: str
    landmark: str  # a path that only this download has
    expected: str
    credit: str
    pattern: str = ""  # with the groups person, and optionally camera and part
    views: tuple[str, ...] = ()  # for each view, the camera names that it goes by; without it they are numbers
    unused: str = "(?!)"  # pictures of the download that no protocol reads


Ranks = tuple[float, float, float]  # 1, 5 and 10


class Benchmark(NamedTuple):
    layout: Layout
    protocol: str  # a key of protocols.PROTOCOLS
    paper: dict[str, Ranks]  # by streams, from its tables 3 to 6, with hard negatives where it reports both
    test_people: int = 0  # half of them, if 0
    boxes: str = ""  # of CUHK03
    unmined: Mapping[str, Ranks] = {}  # the paper's figures without hard negatives


CUHK03 = Layout(
    "CUHK03",
    "cuhk-03.mat",
    "cuhk03_release/cuhk-03.mat",
    "CUHK03 (Li, Zhao, Xiao and Wang, CVPR 2014; The Chinese University of Hong Kong)",
)
CUHK01 = Layout(
    "CUHK01",
    "campus",
    "CUHK01/campus/0001001.png and so on",
    "CUHK01 (Li, Zhao and Wang, ACCV 2012; The Chinese University of Hong Kong)",
    r"campus/(?P<person>\d{4,})00(?P<camera>[1-4])",
    views=("12", "34"),
)
VIPER = Layout(
    "VIPeR",
    "cam_a/[0-9]*_*",
    "VIPeR/cam_a/000_45.bmp, VIPeR/cam_b/000_45.bmp and so on",
    "VIPeR (Gray, Brennan and Tao, PETS 2007)",
    r"cam_(?P<camera>[ab])/(?P<person>\d+)_\d+",
    views=("a", "b"),
)
PRID450S = Layout(
    "PRID450S",
    "cam_a/img_*",
    "cam_a/img_0001.png, cam_b/img_0001.png and so on",
    "PRID450S (Roth, Hirzer, Köstinger, Beleznai and Bischof, 2014; Graz University of Technology)",
    r"cam_(?P<camera>[ab])/img_(?P<person>\d+)",
    views=("a", "b"),
    unused=r"cam_[ab]/(?!img_)[a-z]+_\d+",  # masks
)
PRID2011 = Layout(
    "PRID2011",
    "single_shot",
    "prid_2011/single_shot/cam_a/person_0001.png, the same under cam_b, and so on",
    "PRID2011 (Hirzer, Beleznai, Roth and Bischof, SCIA 2011; Graz University of Technology)",
    r"single_shot/cam_(?P<camera>[ab])/person_(?P<person>\d+)",
    views=("a", "b"),
    unused=r"multi_shot/.*",
)
ILIDS = Layout(
    "i-LIDS",
    "Persons",
    "i-LIDS_Pedestrian/Persons/0001001.jpg and so on",
    "i-LIDS (Zheng, Gong and Xiang, BMVC 2009)",
    r"persons/(?P<person>\d{4,})\d{3}",
)
MARKET_NAME = r"(?P<person>\d+)_c(?P<camera>\d+)(?:[s_].*)?"
MARKET_PARTS = ("bounding_box_train", "query", "bounding_box_test")
MARKET1501 = Layout(
    "Market-1501",
    "bounding_box_train",
    "Market-1501-v15.09.15/{bounding_box_train,query,bounding_box_test}/0002_c1s1_000451_03.jpg and so on",
    "Market-1501 (Zheng, Shen, Tian, Wang, Wang and Tian, ICCV 2015)",
    rf"(?P<part>{'|'.join(MARKET_PARTS)})/{MARKET_NAME}",
    unused=r"gt_bbox/.*|.*/-1_.*",  # person -1 is junk
)

BENCHMARKS = {
    "cuhk03-detected": Benchmark(
        CUHK03,
        "cuhk03",
        {"ctm": (70.68, 92.58, 97.18), "sc": (80.63, 95.62, 98.07), "sc,ctm": (81.88, 96.56, 98.58)},
        boxes="detected",
        unmined={"ctm": (68.44, 91.50, 96.98), "sc": (77.60, 96.10, 98.60), "sc,ctm": (81.28, 96.14, 98.54)},
    ),
    "cuhk03-labeled": Benchmark(
        CUHK03,
        "cuhk03",
        {"ctm": (76.58, 95.64, 98.24), "sc": (85.50, 98.20, 99.50), "sc,ctm": (86.36, 98.54, 99.66)},
        boxes="labeled",
        unmined={"ctm": (73.52, 95.12, 98.56), "sc": (83.20, 97.50, 99.25), "sc,ctm": (84.36, 98.56, 99.80)},
    ),
    "cuhk03-np": Benchmark(CUHK03, "named parts", {}, boxes="detected"),
    "cuhk01-100": Benchmark(
        CUHK01,
        "two views",
        {"ctm": (73.74, 92.32, 98.18), "sc": (93.10, 98.80, 99.80), "sc,ctm": (93.45, 99.62, 99.98)},
        test_people=100,
        unmined={"ctm": (71.18, 91.94, 96.54), "sc": (92.10, 99.50, 99.95), "sc,ctm": (92.32, 98.68, 99.60)},
    ),
    "cuhk01-486": Benchmark(
        CUHK01,
        "two views",
        {"ctm": (53.57, 79.32, 87.13), "sc": (77.16, 92.80, 97.53), "sc,ctm": (78.95, 94.67, 97.64)},
        test_people=486,
        unmined={"ctm": (48.01, 75.91, 84.34)},
    ),
    "viper": Benchmark(
        VIPER, "two views", {"ctm": (32.12, 64.24, 80.38), "sc": (45.82, 74.68, 86.08), "sc,ctm": (50.13, 81.17, 91.46)}
    ),
    "prid450s": Benchmark(
        PRID450S,
        "two views",
        {"ctm": (28.98, 59.47, 73.60), "sc": (52.08, 82.58, 88.36), "sc,ctm": (62.22, 84.00, 93.56)},
    ),
    "ilids": Benchmark(
        ILIDS, "ilids", {"ctm": (44.17, 73.31, 85.02), "sc": (54.80, 81.92, 92.32), "sc,ctm": (62.69, 84.80, 93.31)}
    ),
    "prid2011": Benchmark(
        PRID2011,
        "prid2011",
        {"ctm": (12.00, 32.00, 42.00), "sc": (32.00, 53.00, 63.00), "sc,ctm": (34.00, 60.00, 69.00)},
    ),
    "market1501": Benchmark(MARKET1501, "named parts", {}),
}
DATASETS = (*BENCHMARKS, "folder")
