"""Builds: progress reporting and the memory limit."""

import pytest

from limner.common.i18n import Renderer
from limner.common.progress import observe_progress
from limner.errors import LimnerError
from limner.pipeline.stages.registry import BUILD_STAGES


class StageRecorder:
    """A `ProgressObserver` that records the title and the completed fraction of each stage."""

    def __init__(self):
        self.titles = []
        self.fractions = []

    def update_stage(self, title, completed_fraction):
        self.titles.append(title)
        self.fractions.append(completed_fraction)

    def update_loop(self, title, completed_fraction):
        pass


def record_build_stages(workspace):
    recorder = StageRecorder()
    with observe_progress(recorder):
        workspace.build(model="popular")
    return recorder


def test_stage_names_are_unique():
    assert len({stage.name for stage in BUILD_STAGES}) == len(BUILD_STAGES)


def test_build_reports_translatable_stages_with_increasing_progress(workspace, write_file):
    workspace.ingest(write_file("user,item\na,x\nb,y\n"))
    recorder = record_build_stages(workspace)
    assert recorder.titles[0] == "Resolving identities"
    assert "Fitting popular" in recorder.titles
    assert recorder.fractions == sorted(recorder.fractions)
    assert all(Renderer("zh").render(title) != title for title in recorder.titles)


def test_build_skips_model_stages_for_log_without_items(workspace, write_file):
    workspace.ingest(write_file("user,order,amount\na,1,5\n"))
    assert "Fitting popular" not in record_build_stages(workspace).titles
    assert workspace.manifest.model is None


def test_memory_limit_is_validated_and_saved(workspace_copy):
    with pytest.raises(LimnerError, match="such as 8GB"):
        workspace_copy.build(memory="8")
    workspace_copy.build(memory="2 gb", model="popular")
    assert 'memory = "2 gb"' in (workspace_copy.path / "limner.toml").read_text()


def test_build_over_memory_limit_fails_and_keeps_previous_snapshot(workspace_copy, monkeypatch):
    monkeypatch.setattr("limner.pipeline.stages.registry._PEAK_LABELING_BYTES_PER_USER", 2**30)
    previous_manifest = workspace_copy.manifest
    with pytest.raises(LimnerError, match="Raise `memory`"):
        workspace_copy.build(memory="2GB")
    assert workspace_copy.manifest == previous_manifest
