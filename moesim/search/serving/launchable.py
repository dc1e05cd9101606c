"""Whether an engine can launch a service, by the rules of its export."""

from moesim.base.errors import InputError
from moesim.interop.engines.export import EXPORT_ENGINES, unsupported
from moesim.interop.engines.nodes import servers_of
from moesim.serve.service import Service


def objections(service: Service) -> list[str]:
    """An engine without an export has only the rules of its data file, which every service obeys."""
    if service.serve.engine not in EXPORT_ENGINES:
        return []
    try:
        list(servers_of(service))
    except InputError as error:
        return [str(error)]
    return unsupported(service)
