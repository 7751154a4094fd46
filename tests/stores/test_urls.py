"""A URL means exactly its object, and no message shows its login. Odd logins are only parsed, never requested."""

import io
import traceback
import uuid
from urllib.parse import quote

import fsspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA, load, read
from pca_gpu._util.paths import located
from tests.stores.servers import WebServer

X = np.random.default_rng(0).normal(size=(40, 3))


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def rows(given):
    return np.vstack([block.values.copy() for block in read(given).blocks(1000)])


def everything_in(error):
    """What a traceback shows of an error, and also the errors behind it that one leaves out."""
    behind = error.__cause__ or error.__context__
    return "".join(traceback.format_exception_only(error)) + (everything_in(behind) if behind else "")


@pytest.fixture
def web():
    with WebServer() as server:
        yield server


@pytest.fixture
def folder():
    return f"memory://{uuid.uuid4().hex}"


@pytest.mark.parametrize(
    ("name", "look_alike"),
    [
        ("/x.npy?year=2020", "/x.npy?year=2021"),
        ("/x.npy?sig=a%2Fb%3D", "/x.npy?sig=a/b="),
        ("/a//x.npy", "/a/x.npy"),
        ("/a/./x.npy", "/a/x.npy"),
        ("/a%2Fx.npy", "/a/x.npy"),
        ("/x[1].npy", "/x1.npy"),
        ("/x@2.npy", "/2.npy"),
    ],
)
def test_addresses_that_look_alike_are_different_inputs(web, tmp_path, name, look_alike):
    web.pages.update({name: npy(X[:30]), look_alike: npy(X[30:])})
    urls = [web.url + name, web.url + look_alike]
    assert_array_equal(rows(urls), X)
    pca = PCA(2).fit(X)
    pca.transform_to(urls, tmp_path / "scores.npy")
    assert_allclose(np.load(tmp_path / "scores.npy"), pca.transform(X))
    del web.pages[name]
    with pytest.raises(FileNotFoundError):
        read(urls[0])


def test_spaces_and_a_fragment_are_treated_as_a_browser_does(web):
    web.pages["/my%20x%C3%A9.npy"] = npy(X)
    assert_array_equal(rows(f"{web.url}/my xé.npy#top"), X)


def test_a_glob_takes_the_links_of_an_index_page(web):
    web.pages["/run[1]"] = b"".join(b'<a href="%d.npy">' % number for number in (10, 2))
    web.pages.update({"/run[1]/2.npy": npy(X[:30]), "/run[1]/10.npy": npy(X[30:])})
    assert_array_equal(rows(f"{web.url}/run[1]/*.npy"), X)


def test_brackets_in_a_store_are_part_of_a_name_that_exists(folder):
    fsspec.filesystem("memory").pipe_file(f"{folder}/run1/m.npz", b"other")
    pca = PCA(2).fit(X)
    pca.save(f"{folder}/run[1]/m.npz")
    pca.transform_to(X, f"{folder}/run[1]/s[2].npy")
    assert_allclose(rows(f"{folder}/run[1]/*.npy"), load(f"{folder}/run[1]/m.npz").transform(X))
    assert fsspec.filesystem("memory").cat_file(f"{folder}/run1/m.npz") == b"other"


@pytest.mark.parametrize("name", ["a//m.npz", "a/./m.npz", "b/../a/m.npz"])
def test_an_output_that_a_file_system_may_take_for_another_is_refused(folder, name):
    fsspec.filesystem("memory").pipe_file(f"{folder}/a/m.npz", b"other")
    with pytest.raises(ValueError, match="may name another file"):
        PCA(2).fit(X).save(f"{folder}/{name}")
    assert fsspec.filesystem("memory").cat_file(f"{folder}/a/m.npz") == b"other"


@pytest.mark.parametrize(
    "login",
    ["me:a/hunter2", "me:80/hunter2", "me:a@b/hunter2", "me@corp.test:a/hunter2", "me:a?b=hunter2", "me:[hunter2]"],
)
@pytest.mark.parametrize("scheme", ["ftp", "https"])
def test_a_login_that_could_pass_for_a_host_is_refused(scheme, login):
    with pytest.raises(ValueError, match="cannot be told from its host") as caught:
        located(f"{scheme}://{login}@127.0.0.1/x.csv")
    assert "hunter2" not in everything_in(caught.value)


@settings(derandomize=True, max_examples=300)
@given(user=st.text("me@.", max_size=4), password=st.text("Z1/@:?#=%[ \\", min_size=1, max_size=8))
def test_any_password_is_either_refused_or_kept_from_the_host(user, password):
    try:
        shown = str(located(f"https://{user}:{password}@127.0.0.1/x.csv"))
    except ValueError as error:
        assert "cannot be told from its host" in str(error)
    else:
        assert shown == "https://127.0.0.1/x.csv"
    assert str(located(f"https://me:{quote(password, '')}@127.0.0.1/x.csv")) == "https://127.0.0.1/x.csv"


@pytest.mark.parametrize(
    "url", ["s3://b/a@2/x.npy", "hf://datasets/a@main/x.npy", "http://[::1]:80/a@2.npy", "hdfs:///a//b/./x.npy"]
)
def test_a_url_with_no_login_is_shown_as_it_was_given(url):
    assert str(located(url)) == url


@pytest.mark.parametrize("start", [" ", '"', "<"])
def test_a_pasted_url_is_not_shown_as_a_missing_file(start):
    with pytest.raises(ValueError, match="starts like a URL") as caught:
        located(f"{start}https://me:hunter2@127.0.0.1/x.csv")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("name", ["x.npy", "x.csv", "x.parquet", "x.h5", "x.xlsx", "x.png", "x.nc", "absent.npy"])
def test_no_error_about_an_object_holds_its_login(web, name):
    web.pages[f"/{name.replace('absent', 'x')}?sig=hunter2"] = b"<html>\xff</html>"
    with pytest.raises((ValueError, OSError)) as caught:
        rows(f"{web.url.replace('//', '//me:hunter2@')}/{name}?sig=hunter2")
    assert "hunter2" not in everything_in(caught.value)
