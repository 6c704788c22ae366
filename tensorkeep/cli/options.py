"""Options that several commands take."""

from typing import Annotated

from cyclopts import Parameter

Uri = Annotated[str, Parameter(name="URI")]
Recursive = Annotated[
    bool, Parameter(alias=["-r", "-R"], help="Take directories, with all that is below them.")
]
Json = Annotated[bool, Parameter(help="Report as JSON.")]
Select = Annotated[
    list[str] | None,
    Parameter(help="Only the names that match this pattern, such as 'encoder*'. Repeatable."),
]
