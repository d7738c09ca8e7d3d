"""The formats of strings that llguidance lacks, or reads more loosely than validators do."""

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = _HEX + "{1,4}"


def _groups(least: int, most: int) -> str:
    run = f"{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}}"
    return "" if not most else run if least else f"(?:{run})?"


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))])
_INTERFACE4 = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"
_INTERFACE6 = f"(?:{_IPV6})/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = f"(?:{_YEAR}-(?:{_DAY})|(?:[0-9][0-9]{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_MINUTE})"
_EMAIL = r"[\w+-]+(?:\.[\w+-]+)*@(?:[A-Za-z0-9]+(?:-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}"
_SEGMENTS = r"(?:[\w.~!$&'()*+,;=@/-]|%[0-9a-fA-F]{2})*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(extra: str) -> str:
    digit = f"[A-Za-z0-9{extra}]"
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_BODIES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _INTERFACE4,
    "ipv6interface": _INTERFACE6,
    "ipvanyinterface": f"{_INTERFACE4}|{_INTERFACE6}",
    "base64": _base64("+/"),
    "byte": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": "-?[0-9]+(?:/[1-9][0-9]*)?",
    "idn-email": _EMAIL,
    "name-email": f"{_EMAIL}|[A-Za-z]+(?: [A-Za-z]+)* <{_EMAIL}>",
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    "uri-reference": rf"(?:[a-z][a-z0-9+.-]*:)?{_SEGMENTS}(?:\?{_SEGMENTS})?(?:#{_SEGMENTS})?",
}
PATTERNS = {name: f"^(?:{body})$" for name, body in _BODIES.items()}

BUILT_IN = {"duration", "email", "hostname", "uri"}
ALIASES = {"iri": "uri", "url": "uri", "multi-host-uri": "uri", "idn-hostname": "hostname"}
# These say what a value is for, and any string has them.
ANNOTATIONS = {"binary", "password", "path", "file-path", "directory-path"}
ANNOTATIONS |= {"int32", "int64", "float", "double"}
