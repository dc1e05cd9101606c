"""Every family by its `model_type`, which a text decoder may follow with `_text`."""

from moesim.model.families import hybrid, plain, sparse, unsupported, varied
from moesim.model.families.family import Family

FAMILIES: dict[str, Family] = {
    **plain.FAMILIES,
    **sparse.FAMILIES,
    **hybrid.FAMILIES,
    **varied.FAMILIES,
    **unsupported.FAMILIES,
}
