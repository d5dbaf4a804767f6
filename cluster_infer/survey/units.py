"""The names and units in an observer's table. Letter case means nothing in either."""

import re
import warnings
from functools import cache
from typing import Any

from cluster_infer.common.sheets import BLANK

__all__ = ["SCALED", "UNITS", "profile_name", "radius_scale", "value_scale"]

SCALED = ("r200c", "r500c")
UNITS = {
    "gas_density": "cm-3",
    "electron_density": "cm-3",
    "temperature": "keV",
    "metallicity": "Zsun",
    "xray": "erg/s/cm2/sr",
    "compton_y": "",
}
_SPELLINGS = {"x_ray": "xray", "comptony": "compton_y"}
# astropy's spelling of each symbol. No profile is measured in what their other cases mean, such as mpc.
_SYMBOLS = {x.lower(): x for x in ("Mpc", "Gpc", "keV", "eV", "K", "MK", "W", "J", "Zsun")}
_SYMBOLS |= {"kelvin": "K", "ergs": "erg", "sec": "s", "cc": "cm3"}
_SYMBOLS |= dict.fromkeys(("solar", "zsol", "zsolar", "z_sun", "z_sol", "z_solar", "z_odot"), "Zsun")
_TYPED = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹−·×", "-0123456789-  ", "{}$\\")


def profile_name(text: str) -> str:
    """The suite's spelling of a standard profile type; any other name is kept."""
    name = re.sub(r"[\s_-]+", "_", text.strip().lower())
    name = _SPELLINGS.get(name, name)
    return name if name in UNITS else text.strip()


def _parse(text: str) -> Any:
    from astropy import units

    text = text.lower().translate(_TYPED).replace("☉", "sun").replace("⊙", "sun").strip()
    text = re.sub(r"[a-z_]+", lambda word: _SYMBOLS.get(word[0], word[0]), text)
    with warnings.catch_warnings(action="ignore"), units.add_enabled_units(_solar()):
        return units.Unit(re.sub(r"dimensionless|unitless", "", "1" * text.startswith("/") + text))


@cache
def _solar() -> Any:
    from astropy import units

    return units.def_unit("Zsun", units.dimensionless_unscaled)


@cache
def radius_scale(text: str) -> tuple[str, float]:
    """The kind of a radius unit (kpc, kpc/h, r200c or r500c), and the factor that converts to it."""
    word = re.sub(r"[\s_{},^*()]", "", text.lower().translate(_TYPED))
    if word in (*BLANK, "kpc"):
        return "kpc", 1.0
    if scaled := re.fullmatch(r"(?:r/)?r([25]00)(?:c|crit)?", word):
        return f"r{scaled[1]}c", 1.0
    length = re.sub(r"^h-1|/h$|h-1$", "", word)
    try:
        return "kpc" if length == word else "kpc/h", float(_parse(length).to("kpc"))
    except ValueError:
        raise ValueError(
            f"the radius unit {str(text)!r} is not a length (kpc, Mpc, Mpc/h), r200c or r500c"
        ) from None


@cache
def value_scale(profile: str, text: str, power: float = 1) -> float:
    """The factor from a stated unit, raised to that ``power``, to the suite's."""
    from astropy import units

    if text.strip().lower() in BLANK:
        return 1.0
    if profile not in UNITS:
        raise ValueError(
            f"the profile {str(profile)!r} is not one of {', '.join(UNITS)}; "
            "a profile of your own suite takes no unit"
        )
    try:
        unit, kelvin = _parse(text), units.temperature_energy() if profile == "temperature" else []
        if isinstance(unit, units.UnitBase) and not re.search("%|percent", text):  # Not dex, nor relative.
            return float((unit**power).to(_parse(UNITS[profile]), equivalencies=kelvin))
    except ValueError:
        pass
    raise ValueError(
        f"the unit {text!r} does not convert to {profile}'s, {UNITS[profile] or 'a pure number'}"
    )
