"""Plants imports in a small crate, in each way that Rust can write them, for layers.py to find."""

from pathlib import Path

import pytest
from layers import faults


def crate_with(folder: Path, in_scheduler: str) -> list[str]:
    files = {
        "lib.rs": "pub use scheduler::Finish;\npub use server::{config::ServerConfig, routes};",
        "scheduler/mod.rs": "mod queue;",
        "scheduler/queue.rs": in_scheduler,
        "scheduler/pool.rs": "use super::queue::Queue;",
        "server/mod.rs": "use crate::Finish;",
        "helper.rs": "use crate::server::config;",
        "server/config.rs": "",
    }
    for name, code in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(code)
    return list(faults(folder, ["scheduler", "server"]))


@pytest.mark.parametrize(
    "code",
    [
        "use crate::server::config::ServerConfig;",
        "use crate::{Finish, server::config};",
        "use crate::{\n    Finish as End,\n    server::{self, config::{ServerConfig}},\n};",
        "use crate::{Finish, ServerConfig};",
        "use super::super::server::*;",
        "fn f() { crate::routes(); }",
        "use stepwatch::ServerConfig;",
    ],
)
def test_an_import_from_above_is_found(tmp_path: Path, code: str) -> None:
    found = crate_with(tmp_path, code)
    assert found and all(fault.startswith("scheduler/queue.rs imports server/") for fault in found)


def test_a_circle_is_found_and_comments_and_tests_do_not_count(tmp_path: Path) -> None:
    assert crate_with(tmp_path, "// crate::server\n#[cfg(test)]\nmod tests {\n    use crate::server;\n}") == []
    (circle,) = crate_with(tmp_path, "use super::{pool::Pool};")
    assert circle.startswith("a circle") and "scheduler/pool.rs" in circle


def test_an_import_through_a_helper_or_a_glob_is_found(tmp_path: Path) -> None:
    assert crate_with(tmp_path, "use crate::helper;") == ["scheduler/queue.rs imports helper.rs, which is above it"]
    assert "scheduler/queue.rs imports server/config.rs, which is above it" in crate_with(tmp_path, "use crate::*;")
