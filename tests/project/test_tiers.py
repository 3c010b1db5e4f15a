"""A test that is not marked heavy, such as these, cannot start anything heavy."""

import pytest
from playwright.sync_api import sync_playwright
from servers import S3
from support import cli, spawn


def refused():
    return pytest.raises(pytest.fail.Exception, match=r"needs @pytest\.mark\.heavy")


def test_a_run_on_ray_is_refused(folder):
    with refused():
        cli("run", folder.write())


def test_another_python_is_refused():
    with refused():
        spawn("--help")


def test_an_s3_server_is_refused():
    with refused():
        S3()


def test_a_browser_is_refused():
    with refused(), sync_playwright():
        pass
