"""The attribute names that OpenRTB 2.5 and 2.6 define for a bid request."""

_CHANNEL_ATTRIBUTES = (
    "id name domain cattax cat sectioncat pagecat privacypolicy publisher content keywords kwarray "
    "inventorypartnerdomain"
)
_STREAM_ATTRIBUTES = (
    "mimes minduration maxduration startdelay maxseq poddur protocols podid podseq rqddurs "
    "sequence slotinpod mincpmpersec battr maxextended minbitrate maxbitrate delivery companionad "
    "api companiontype durfloors"
)
ROOT_OBJECT = ""
_ATTRIBUTE_NAMES = {
    ROOT_OBJECT: "id imp site app dooh device user test at tmax wseat bseat allimps cur wlang "
    "wlangb acat bcat cattax badv bapp source regs",
    "imp": "id metric banner video audio native pmp displaymanager displaymanagerver instl tagid "
    "bidfloor bidfloorcur clickbrowser secure iframebuster rwdd ssai exp qty dt refresh",
    "source": "fd tid pchain schain",
    "regs": "coppa gdpr us_privacy gpp gpp_sid",
    "metric": "type value vendor",
    "banner": "format w h btype battr pos mimes topframe expdir api id vcm",
    "format": "w h wratio hratio wmin",
    "video": f"{_STREAM_ATTRIBUTES} w h protocol placement plcmt linearity skip skipmin "
    "skipafter boxingallowed playbackmethod playbackend pos poddedupe",
    "audio": f"{_STREAM_ATTRIBUTES} feed stitched nvol",
    "native": "request ver api battr",
    "pmp": "private_auction deals",
    "deals": "id bidfloor bidfloorcur at wseat wadomain guar mincpmpersec durfloors",
    "site": f"{_CHANNEL_ATTRIBUTES} page ref search mobile",
    "app": f"{_CHANNEL_ATTRIBUTES} bundle storeurl ver paid",
    "publisher": "id name cattax cat domain",
    "device": "geo dnt lmt ua sua ip ipv6 devicetype make model os osv hwv h w ppi pxratio js "
    "geofetch flashver language langb carrier mccmnc connectiontype ifa didsha1 didmd5 dpidsha1 "
    "dpidmd5 macsha1 macmd5",
    "geo": "lat lon type accuracy lastfix ipservice country region regionfips104 metro city zip "
    "utcoffset",
    "user": "id buyeruid yob gender keywords kwarray customdata geo data consent eids",
    "data": "id name segment",
    "segment": "id name value",
}
ATTRIBUTES = {
    name: frozenset((*attributes.split(), "ext")) for name, attributes in _ATTRIBUTE_NAMES.items()
}
"""The standard attributes of commonly mapped objects. Any other name is caller-defined."""
