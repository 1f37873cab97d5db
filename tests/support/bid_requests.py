"""Synthetic OpenRTB logs."""

import json

import numpy as np

_USER_AGENTS = (
    "Mozilla/5.0 (Windows NT 10.0) AppleWebKit/537.36 Chrome/120.0 Safari/537.36",
    "Mozilla/5.0 (iPhone; CPU iPhone OS 17_1 like Mac OS X) Version/17.1 Safari/604.1",
)
_SIZES = ((300, 250), (728, 90), (320, 50))


def _generate_impression(random, number):
    w, h = _SIZES[random.integers(3)]
    media = (
        {"banner": {"w": w, "h": h, "pos": int(random.integers(2))}},
        {"banner": {"format": [{"w": w, "h": h}, {"w": 160, "h": 600}]}},
        {"video": {"w": 640, "h": 480, "mimes": ["video/mp4"], "startdelay": 0}},
        {"native": {"request": '{"ver":"1.2"}', "ver": "1.2"}},
    )
    floor = round(float(random.exponential(0.5)), 2)
    return {"id": str(number), "bidfloor": floor} | media[random.integers(4)]


def generate_bid_request(random, impressions=1):
    inventory = {"id": str(random.integers(20)), "cat": [f"IAB{random.integers(5)}", "IAB9"]}
    segments = [{"id": f"s{number}"} for number in random.integers(9, size=random.integers(3))]
    return {
        "id": random.bytes(8).hex(),
        "imp": [_generate_impression(random, number + 1) for number in range(impressions)],
        "site" if random.random() < 0.6 else "app": inventory,
        "device": {
            "ua": _USER_AGENTS[random.integers(2)],
            "ip": f"10.0.{random.integers(9)}.{random.integers(250)}",
            "geo": {"country": ("USA", "DEU", "JPN")[random.integers(3)]},
        },
        "user": {"id": f"u{random.integers(10**6)}", "data": [{"id": "d", "segment": segments}]},
        "ext": {"exchange": {"anything": [1, None]}},
    }


def generate_log_records(row_count, seed=0):
    """Video impressions, creative c0 and evening hours have higher click rates."""
    random = np.random.default_rng(seed)
    lines = []
    for number in range(row_count):
        request = generate_bid_request(random, impressions=1 + (number % 5 == 0))
        shown = request["imp"][random.integers(len(request["imp"]))]
        time, creative = 1_700_000_000 + number * 600, f"c{random.integers(4)}"
        logit = -2.5 + 2 * ("video" in shown) + 1.5 * (creative == "c0") + (time % 86400 > 64800)
        click = int(random.random() < 1 / (1 + np.exp(-logit)))
        outcome = {"timestamp": time, "impid": shown["id"], "click": click, "price": 3 * click}
        lines.append({"request": request, "candidate": {"creative": creative}} | outcome)
    return lines


def write_json_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
