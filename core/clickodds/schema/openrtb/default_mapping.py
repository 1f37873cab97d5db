"""The default mapping for a log of bid requests."""

from clickodds.schema.openrtb.mapping import RequestMapping


def _list_channel_paths(attribute: str) -> list[str]:
    return [f"{channel}.{attribute}" for channel in ("site", "app", "dooh")]


def _list_geo_paths(attribute: str) -> list[str]:
    return [f"device.geo.{attribute}", f"user.geo.{attribute}"]


def _list_size_paths(dimension: str) -> list[str]:
    return [
        f"imp.banner.{dimension}",
        f"imp.banner.format[0].{dimension}",
        f"imp.video.{dimension}",
    ]


# Each "=" constant is the default value from the specification, except that of media_type.
DEFAULT_MAPPING = RequestMapping(literal_tokens=("NA",)).with_default_columns(
    {
        "user_id": ["user.id", "user.buyeruid", "device.ifa"],
        "weekday": "@weekday",
        "hour": "@hour",
        "auction_type": ["at", "=2"],
        "media_type": ["imp.banner", "imp.video", "imp.native", "imp.audio", "=other"],
        "tag_id": "imp.tagid",
        "width": _list_size_paths("w"),
        "height": _list_size_paths("h"),
        "format_widths": "imp.banner.format[].w",
        "format_heights": "imp.banner.format[].h",
        "position": ["imp.banner.pos", "imp.video.pos"],
        "interstitial": ["imp.instl", "=0"],
        "rewarded": ["imp.rwdd", "=0"],
        "floor": ["imp.bidfloor", "=0"],
        "floor_currency": ["imp.bidfloorcur", "=USD"],
        "deals": "imp.pmp.deals[].id",
        "video_placement": "imp.video.placement",
        "video_plcmt": "imp.video.plcmt",  # Replaces `placement` in 2.6, with different codes.
        "video_start_delay": "imp.video.startdelay",
        "video_max_duration": "imp.video.maxduration",
        "video_skippable": "imp.video.skip",
        "video_playback": "imp.video.playbackmethod[]",
        "native_version": "imp.native.ver",
        "channel": ["site", "app", "dooh"],
        "property_id": _list_channel_paths("id"),
        "domain": _list_channel_paths("domain"),
        "app_bundle": "app.bundle",
        "publisher_id": _list_channel_paths("publisher.id"),
        "categories": {
            "paths": ["site.cat[]", "app.cat[]"],
            "parts": [["site.cattax", "app.cattax", "=1"], ["site.cat[]", "app.cat[]"]],
        },
        "user_agent": "device.ua",
        "ip": ["device.ip", "device.ipv6"],
        "device_type": "device.devicetype",
        "device_make": "device.make",
        "device_model": ["device.model", "device.sua.model"],
        "os": ["device.os", "device.sua.platform.brand"],
        "language": ["device.language", "device.langb"],
        "carrier": "device.carrier",
        "connection_type": "device.connectiontype",
        "country": _list_geo_paths("country"),
        "region": _list_geo_paths("region"),
        "city": _list_geo_paths("city"),
        "segments": {
            "paths": "user.data[].segment[]",
            "parts": [
                ["user.data[].id", "user.data[].name"],
                ["user.data[].segment[].id", "user.data[].segment[].name"],
                "user.data[].segment[].value",
            ],
        },
    }
)
