"""What `check` returns, and how it prints."""

import textwrap
from dataclasses import dataclass, field

from funcgrad._runtime.display import html_table

_MAX_NAMES_SHOWN = 4


@dataclass(frozen=True)
class Finding:
    """The outcome of one of the tests in `check`."""

    name: str
    ok: bool | None
    """None where the test does not apply, or has no reference."""
    detail: str
    module: str | None = None
    """The name of the module at fault, as in `named_modules()`. The model itself is ""."""


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `check`. `report["hvp"]` is the finding of that name."""

    findings: tuple[Finding, ...]
    routes: dict[str, str]
    """For "per_sample_grads" and "hvp": "fast", or "fallback" or "refused" with the reason."""
    plans: dict[str, str] = field(default_factory=dict)
    """How each of the two calls runs, unless it is refused."""
    without_factors: dict[str, str] = field(default_factory=dict)
    """The parameters whose per-sample gradients the reductions must materialise, each with the reason."""

    @property
    def ok(self) -> bool:
        return all(finding.ok is not False for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, name: str) -> Finding:
        return {finding.name: finding for finding in self.findings}[name]

    def _title(self) -> str:
        failed = [finding.name for finding in self.findings if finding.ok is False]
        return f"funcgrad.check: {'FAILED ' + ', '.join(failed) if failed else 'ok'}"

    def _rows(self) -> list[tuple[str, str, str]]:
        marks = {True: "ok", False: "FAILED", None: "skipped"}
        rows = [(finding.name, marks[finding.ok], finding.detail) for finding in self.findings]
        rows += [(call, "route", route) for call, route in self.routes.items()]
        rows += [(call, "plan", plan) for call, plan in self.plans.items()]
        for reason in dict.fromkeys(self.without_factors.values()):
            names = [name for name, own in self.without_factors.items() if own == reason]
            more = f" and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
            rows.append(("no factors", "plan", f"{', '.join(names[:_MAX_NAMES_SHOWN])}{more}: {reason}."))
        return rows

    def __repr__(self) -> str:
        lines = [self._title()]
        for name, mark, detail in self._rows():
            lead = f"  {name:<18}{mark:<9}"
            lines += textwrap.wrap(
                detail,
                100,
                initial_indent=lead,
                subsequent_indent=" " * len(lead),
                break_long_words=False,
                break_on_hyphens=False,
            )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return html_table(self._title(), self._rows())
