import pytest

import limner

LINKED_EVENTS_CSV = """user,device_id,email,item,date,amount
,zed-phone,,tea,2024-01-01,1
zed77,zed-phone,Zed.Quill@example.com,jam,2024-01-02,2
,family,,rye,2024-01-03,4
zed77,family,,rye,2024-01-04,8
bo,family,,tea,2024-01-05,16
bo,,,oats,2024-01-06,32
cy,,,tea,2024-01-07,64
cy,,,figs,2024-01-07,128
"""
"""The amounts are distinct powers of two, so a sum identifies the rows that it includes."""


@pytest.fixture
def workspace():
    """A workspace in the directory "shop", which the first import creates."""
    return limner.Workspace("shop")


@pytest.fixture
def build_label(workspace):
    """A function that builds `workspace` and returns the values of one label by user id."""

    def build_and_get_label(name):
        workspace.build()
        labels = workspace.labels()
        return dict(zip(labels["user"].to_pylist(), labels[name].to_pylist(), strict=True))

    return build_and_get_label


@pytest.fixture
def linked_workspace(workspace, write_file):
    """A built workspace in which zed77 has a device, an email address and a phone number, and shares a device."""
    workspace.ingest(write_file(LINKED_EVENTS_CSV))
    workspace.ingest(write_file("user,phone,city\nzed77,139 1234 5670,Quillton\nbo,,Leeds\n", "users.csv"), "users")
    workspace.build()
    return workspace
