import pytest

from funcgrad._rules import registry


@pytest.fixture(autouse=True)
def own_rules(monkeypatch):
    monkeypatch.setattr(registry, "FROM_USERS", {})
