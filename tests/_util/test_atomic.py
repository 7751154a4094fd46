import os
import stat

import pytest

from pca_gpu._util.atomic import check_output, replacing


def test_the_file_appears_only_at_the_end(tmp_path):
    with replacing(tmp_path / "out") as temporary:
        temporary.write_text("new")
        assert temporary.parent == tmp_path.resolve() and not (tmp_path / "out").exists()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "new")]


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt, SystemExit])
def test_a_failure_leaves_the_earlier_file_and_nothing_else(tmp_path, failure):
    (tmp_path / "out").write_text("earlier")
    with pytest.raises(failure), replacing(tmp_path / "out") as temporary:
        temporary.write_text("half")
        raise failure
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "earlier")]


def test_permissions_are_ordinary_or_those_of_the_earlier_file(tmp_path):
    out, plain = tmp_path / "out", tmp_path / "plain"
    plain.touch()
    with replacing(out):
        pass
    assert out.stat().st_mode == plain.stat().st_mode
    out.chmod(0o600)
    with replacing(out) as temporary:
        assert stat.S_IMODE(temporary.stat().st_mode) == 0o600
    assert stat.S_IMODE(out.stat().st_mode) == 0o600


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "latest").symlink_to("run-7")
    with replacing(tmp_path / "latest") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "latest").is_symlink() and (tmp_path / "run-7").read_text() == "new"


@pytest.mark.parametrize("name", ["data", "soft", "hard", "folder/../data"])
def test_an_input_is_refused_under_any_name(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (data := tmp_path / "data").write_text("rows")
    (tmp_path / "soft").symlink_to(data)
    (tmp_path / "hard").hardlink_to(data)
    for out, given in ((tmp_path / name, data), (data, tmp_path / name)):
        with pytest.raises(ValueError, match="would replace the input"), replacing(out, [given]):
            pass


def test_bad_paths_are_named(tmp_path):
    with pytest.raises(IsADirectoryError, match="is a folder"):
        check_output(tmp_path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        check_output(tmp_path / "absent" / "out")
    with pytest.raises(ValueError, match="inside the input"):
        check_output(tmp_path / "out", [tmp_path])
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        check_output(tmp_path / "pipe")


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anything")
def test_a_read_only_file_is_kept(tmp_path):
    (tmp_path / "out").touch(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        check_output(tmp_path / "out")
