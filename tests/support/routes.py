"""A second way to the same files, which names their versions differently."""

from ast import literal_eval
from dataclasses import replace

from tensorkeep.filesystem.layers.intercept import intercept
from tensorkeep.filesystem.location import locate
from tensorkeep.testing.faults import serve


def other_route(uri):
    """`uri` under a new scheme, as gs:// is to a bucket's mount, or one gcsfuse host to another."""
    location = locate(uri)
    return serve(with_other_versions(location.store.plugin), location)


def with_other_versions(ops):
    """The table `ops`, whose versions mean the same and look different."""

    def renamed(stat):
        if stat.version is None:
            return stat
        version = f"other {stat.version!r}"
        return replace(stat, version=version)

    def wrap(slot, op):
        def call(*args, **options):
            for name in {"version", "if_version"} & options.keys():
                options[name] = options[name] and literal_eval(options[name].removeprefix("other "))
            result = op(*args, **options)
            if slot == "list":
                return ((path, renamed(stat)) for path, stat in result)
            return renamed(result) if slot == "stat" else result

        return call

    return intercept(ops, wrap)
