import os
import pickle
import shlex
import shutil
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA, load, read
from pca_gpu.sources.files.variants import Variant, matched, names_of

pl = pytest.importorskip("polars")


def genotypes(n_samples=61, n_variants=400, seed=0):
    """Three populations, with 3% of the calls missing."""
    rng = np.random.default_rng(seed)
    frequencies = np.clip(rng.uniform(0.1, 0.9, n_variants) + 0.2 * rng.standard_normal((3, n_variants)), 0, 1)
    calls = rng.binomial(2, frequencies[np.arange(n_samples) % 3]).astype("f4")
    calls[rng.random(calls.shape) < 0.03] = np.nan
    return calls


def variants(count, first=0):
    return [Variant("1", f"rs{number}", str(100 + number), "A", "G") for number in range(first, first + count)]


def write_bed(path, calls, described=None):
    """Written by hand, as PLINK's manual describes it: two bits a call, the first sample lowest."""
    codes = np.select([np.isnan(calls), calls == 2, calls == 1], [1, 0, 2], 3).T
    codes = np.pad(codes, ((0, 0), (0, -len(calls) % 4))).reshape(len(codes), -1, 4)
    path.write_bytes(b"\x6c\x1b\x01" + (codes @ [1, 4, 16, 64]).astype("u1").tobytes())
    lines = [
        f"{v.chromosome}\t{v.id}\t0\t{v.position}\t{v.counted}\t{v.other}\n" for v in described or variants(len(codes))
    ]
    path.with_suffix(".bim").write_text("".join(lines))
    path.with_suffix(".fam").write_text("".join(f"f{row % 3} {row:03} 0 0 2 -9\n" for row in range(len(calls))))
    return path


def rows_of(source, max_rows=5):
    return np.concatenate([block.values for block in source.blocks(max_rows)])


def model(n_components=3, **params):
    return PCA(n_components, standardize="binomial", missing="mean", **params)


@pytest.fixture
def cohort(tmp_path):
    return write_bed(tmp_path / "cohort.bed", genotypes())


def test_the_command_agrees_with_plink2(tmp_path):
    if not shutil.which("plink2") and os.environ.get("CI") != "true":
        pytest.skip("plink2 is not installed")
    calls = genotypes(90, 1200)
    calls[:, 5] = 2  # monomorphic
    described = variants(1200)
    for place, chromosome in enumerate(["chr2", "X", "Y", "XY", "MT"]):
        for number in range(1100 + 20 * place, 1120 + 20 * place):
            described[number] = described[number]._replace(chromosome=chromosome)
    write_bed(tmp_path / "cohort.bed", calls, described)
    commands = [
        shlex.split("plink2 --bfile cohort --pca 10 meanimpute --threads 1 --memory 640"),
        [sys.executable, *shlex.split("-m pca_gpu.cli fit cohort.bed -k 10 --standardize binomial --missing mean")],
    ]
    commands[1] += ["-o", "model.npz", "--scores", "scores.csv"]
    said = [subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True) for command in commands]
    assert "60 variants on X, Y or MT are left out" in said[1].stdout

    pca = load(tmp_path / "model.npz")
    eigenvalues = pca.explained_variance_ * (pca.n_samples_ - 1) / pca.n_features_in_
    assert_allclose(eigenvalues, np.loadtxt(tmp_path / "plink2.eigenval"), rtol=1e-5)
    theirs = pl.read_csv(tmp_path / "plink2.eigenvec", separator="\t", infer_schema_length=0)
    ours = pl.read_csv(tmp_path / "scores.csv", infer_schema_length=0)
    assert ours.select("FID", "IID").rows() == theirs.select("#FID", "IID").rows()
    vectors = theirs[:, 2:].to_numpy().astype(float)
    assert_allclose(ours[:, 2:].to_numpy().astype(float), pca.transform(tmp_path / "cohort.bed"), atol=1e-4)
    # PLINK fills missing calls with the means here too.
    scores = pca.set_params(standardize=pca.scale_).transform(tmp_path / "cohort.bed") / pca.singular_values_
    assert_allclose(scores * np.sign((scores * vectors).sum(axis=0)), vectors, atol=5e-5)


def test_rows_and_columns_are_the_calls(cohort):
    source = pickle.loads(pickle.dumps(read(cohort)))
    assert source.feature_names[:2] == ("rs0_A(/G)", "rs1_A(/G)")
    assert_array_equal(rows_of(source), genotypes())
    assert_array_equal(np.concatenate([block.values for block in source.column_blocks(64)]).T, genotypes())
    assert_array_equal(source.sample(7), genotypes()[:56:8])


@pytest.mark.parametrize("solver", ["full", "covariance_eigh", "arpack"])
def test_a_fit_equals_the_textbook_formula(cohort, device, solver):
    calls = genotypes().astype("f8")
    p = np.nanmean(calls, axis=0) / 2
    with np.errstate(invalid="ignore"):
        standard = np.nan_to_num((calls - 2 * p) / np.sqrt(2 * p * (1 - p)))
    pca = model(device=device, svd_solver=solver)
    scores = pca.fit_transform(cohort)
    assert_allclose(pca.singular_values_, np.linalg.svd(standard, compute_uv=False)[:3], rtol=5e-6)
    placed = [
        np.linalg.lstsq(pca.components_.T[seen], row[seen])[0] for row, seen in zip(standard, calls >= 0, strict=True)
    ]
    assert_allclose(scores, placed, atol=1e-4)
    assert_allclose(pca.set_params(standardize=pca.scale_).transform(cohort), standard @ pca.components_.T, atol=1e-4)


def test_one_file_for_each_chromosome(tmp_path):
    calls = genotypes()
    for chromosome, start, stop in (1, 0, 150), (2, 150, 160), (10, 160, 400):
        write_bed(tmp_path / f"chr{chromosome}.bed", calls[:, start:stop], variants(stop - start, start))
    source = read(tmp_path / "chr*.bed")
    assert_array_equal(rows_of(source), calls)
    assert_array_equal(np.concatenate([block.values for block in source.column_blocks(64)]).T, calls)
    assert_array_equal(rows_of(read(tmp_path).select(source.feature_names[::-1])), calls[:, ::-1])
    write_bed(tmp_path / "chr3.bed", calls[:9])
    with pytest.raises(ValueError, match="different samples"):
        read(tmp_path)


def test_a_saved_model_matches_variants_and_alleles(cohort, tmp_path):
    model().fit(cohort).save(tmp_path / "model.npz")
    pca = load(tmp_path / "model.npz")
    order = np.random.default_rng(0).permutation(410)
    calls = np.hstack([genotypes(), np.ones((61, 10), "f4")])[:20, order]
    described = [variants(410)[place] for place in order]
    calls[:, ::3] = 2 - calls[:, ::3]
    described[::3] = [variant._replace(counted="G", other="A") for variant in described[::3]]
    with pytest.warns(UserWarning, match=f"alleles of {(order[::3] < 400).sum()} variants the other way round"):
        scores = pca.transform(write_bed(tmp_path / "new.bed", calls, described))
    assert_allclose(scores, pca.transform(cohort)[:20], atol=1e-5)


@pytest.mark.parametrize("ids", ["rs{}", "."])
def test_variants_from_the_other_strand_are_refused(tmp_path, ids):
    described = [variant._replace(id=ids.format(number)) for number, variant in enumerate(variants(400))]
    pca = model().fit(write_bed(tmp_path / "old.bed", genotypes(), described))
    described[7] = described[7]._replace(counted="T", other="C")
    with pytest.raises(ValueError, match="1 have other alleles"):
        pca.transform(write_bed(tmp_path / "new.bed", genotypes(), described))


@pytest.mark.parametrize("n_absent", [1, 250])
def test_an_absent_variant_is_a_missing_call(cohort, tmp_path, n_absent):
    pca = model().fit(cohort)
    kept = np.sort(np.random.default_rng(0).permutation(400)[n_absent:])
    gappy = np.full_like(genotypes(), np.nan)
    gappy[:, kept] = genotypes()[:, kept]
    expected = pca.transform(write_bed(tmp_path / "gappy.bed", gappy))
    fewer = write_bed(tmp_path / "fewer.bed", gappy[:, kept], [variants(400)[place] for place in kept])
    with pytest.warns(UserWarning, match=f"lacks {n_absent} of the 400 variants.*missing calls"):
        assert_allclose(pca.transform(fewer), expected, atol=1e-5)
        pca.transform_to(fewer, tmp_path / "scores.npy")
    assert_allclose(np.load(tmp_path / "scores.npy"), expected, atol=1e-5)


def test_a_file_with_few_of_the_variants_is_refused(cohort, tmp_path):
    with pytest.raises(ValueError, match=r"lacks 370 of the 400 variants.*'rs0_A.*same ids"):
        model().fit(cohort).transform(write_bed(tmp_path / "new.bed", genotypes(), variants(400, first=370)))


@pytest.mark.parametrize("ids", [".", "rs1"])
def test_an_insertion_is_not_taken_for_the_deletion_at_its_locus(tmp_path, ids):
    calls = genotypes(n_variants=12)
    described = [Variant("1", ids, "5", "AT", "A"), Variant("1", ids, "5", "A", "AT"), *variants(10, first=2)]
    pca = model().fit(write_bed(tmp_path / "old.bed", calls, described))

    def projected(places):
        return pca.transform(write_bed(tmp_path / "new.bed", calls[:, places], [described[place] for place in places]))

    with warnings.catch_warnings(action="error"):
        assert_allclose(projected([1, 0, *range(2, 12)]), projected(range(12)), atol=1e-6)
    with pytest.warns(UserWarning, match="lacks 1 of the 12"):
        without_first = projected(range(1, 12))
    calls[:, 0] = np.nan
    assert_allclose(without_first, projected(range(12)), atol=1e-6)


def test_an_id_that_ends_in_a_number_is_not_taken_for_its_neighbour():
    with pytest.warns(UserWarning, match="lacks 1 of the 2"):
        places, _ = matched(["snp#1_A(/G)", "snp#2_A(/G)"], [Variant("1", "snp#2", "5", "A", "G")], "new.bed")
    assert places.tolist() == [-1, 0]


def test_an_indel_with_an_id_of_its_own_may_be_swapped():
    with pytest.warns(UserWarning, match="other way round"):
        places, is_swapped = matched(["rs1_AT(/A)"], [Variant("1", "rs1", "5", "A", "AT")], "new.bed")
    assert (places.tolist(), is_swapped.tolist()) == ([0], [True])


def test_a_model_that_knows_no_alleles_is_refused(cohort):
    frame = pl.from_numpy(genotypes(), [variant.id for variant in variants(400)])
    with pytest.raises(ValueError, match="'rs0' is not named like a variant"):
        model().fit(frame).transform(cohort)


def test_an_allele_that_no_sample_has_is_matched_by_the_other():
    new = [Variant("1", f"rs{n}", "1", *alleles) for n, alleles in enumerate(["0G", "0A", "GA", "G0"])]
    with pytest.warns(UserWarning, match="3 variants"):
        _, is_swapped = matched(["rs0_A(/G)", "rs1_A(/G)", "rs2_0(/G)", "rs3_0(/G)"], new, "new.bed")
    assert is_swapped.tolist() == [False, True, True, True]


@settings(max_examples=100)
@given(st.lists(st.tuples(st.sampled_from([".", "rs1", "rs2", "1:5"]), st.sampled_from("567"), st.permutations("ACG"))))
def test_names_differ_and_find_their_own_variants(drawn):
    described = [Variant("1", name, position, *alleles[:2]) for name, position, alleles in drawn]
    names = names_of(described)
    assert len(set(names)) == len(names)
    places, is_swapped = matched(names[::-1], described, "the same file")
    assert places.tolist() == list(range(len(names)))[::-1]
    assert not is_swapped.any()


def test_choosing_variants(tmp_path):
    def names(chromosomes, **options):
        described = [v._replace(chromosome=name) for v, name in zip(variants(4), chromosomes.split(), strict=True)]
        source = read(write_bed(tmp_path / "a.bed", genotypes(8, 4), described), **options)
        return [name[:3] for name in source.feature_names]

    assert names("1 23 25 chrM") == ["rs0", "rs2"]
    assert names("1 23 29 X") == ["rs0", "rs1", "rs2"]  # cattle
    assert names("1 1 1 X", columns=["rs1", "rs3_A(/G)"]) == ["rs1", "rs3"]
    assert names("1 1 1 1", exclude=["rs1", "FID"]) == ["rs0", "rs2", "rs3"]
    with pytest.raises(ValueError, match="no variant 'rs9'"):
        names("1 1 1 1", exclude="rs9")
    with pytest.raises(ValueError, match="no variants left"):
        names("X X X X")


def on_chromosomes(numbers, n_each=100):
    chromosomes = np.repeat(numbers, n_each)
    return [v._replace(chromosome=str(name)) for v, name in zip(variants(len(chromosomes)), chromosomes, strict=True)]


def test_chromosomes_23_and_24_are_kept_if_they_are_autosomes(tmp_path):
    calls = genotypes(30, 300)
    fish = write_bed(tmp_path / "fish.bed", calls, on_chromosomes([22, 23, 24]))
    named = write_bed(tmp_path / "named.bed", calls, on_chromosomes([22, 23, "X"]))
    y = calls[:, 200:]
    y[y == 1] = 0
    human = write_bed(tmp_path / "human.bed", calls, on_chromosomes([22, 23, 24]))
    with pytest.warns(UserWarning, match="200 variants on chromosomes 23, 24 are left out"):
        pca = model().fit(human)
    with warnings.catch_warnings(action="error"):
        assert pca.transform(human).shape == (30, 3) and pca.n_features_in_ == 100
        assert model().fit(fish).n_features_in_ == 300
        assert model().fit(named).n_features_in_ == 200
        assert model().fit(read(human, columns="chr1-23")).n_features_in_ == 200
        assert model().fit(read(human, exclude=["chr23", "chr24"])).n_features_in_ == 100


def test_variants_at_negative_positions_are_left_out(tmp_path):
    described = variants(4)
    described[1] = described[1]._replace(position="-101")
    source = read(write_bed(tmp_path / "a.bed", genotypes(9, 4), described))
    assert_array_equal(rows_of(source), genotypes(9, 4)[:, [0, 2, 3]])
    assert read(tmp_path / "a.bed", columns=["chr1", "chrX"]).n_features == 3
    assert "negative" in source.origin.notes[0]


@pytest.mark.parametrize(
    ("suffix", "header"),
    [
        (".fam", "#FID IID PAT MAT SEX PHENO1\n"),
        (".fam", "V1 V2 V3 V4 V5 V6\r\n"),
        (".fam", "# five words make six fields\nFID IID PAT MAT SEX PHENO\n"),
        (".fam", "\ufeff"),
        (".bim", "CHR SNP CM BP A1 A2\n"),
        (".bim", "## made by a tool of 1\n#CHROM\tID\tCM\tPOS\tALT\tREF\n"),
    ],
)
def test_a_header_is_no_sample_and_no_variant(cohort, suffix, header):
    path = cohort.with_suffix(suffix)
    path.write_text(header + path.read_text(), "utf-8")
    assert_array_equal(rows_of(read(cohort)), genotypes())
    assert next(read(cohort).carrying().blocks(1)).carried.row(0) == ("f0", "000")


@settings(max_examples=25)
@given(st.integers(1, 14), st.integers(1, 9), st.integers(1, 6), st.sampled_from(["SNP", "individual"]))
def test_calls_are_those_that_bed_reader_wrote(tmp_path, n_samples, n_variants, step, major):
    calls = genotypes(n_samples, n_variants)
    pytest.importorskip("bed_reader").to_bed(tmp_path / "a.bed", calls, major=major)
    source = read(tmp_path / "a.bed")
    assert_array_equal(rows_of(source, step), calls)
    assert_array_equal(np.concatenate([block.values for block in source.column_blocks(step)]), calls.T)
    assert {row.tobytes() for row in source.sample(step)} <= {row.tobytes() for row in calls}


def test_a_text_file_of_that_name_is_a_table(tmp_path):
    (tmp_path / "peaks.bed").write_text("chr1\t1\t2\nchr1\t4\t9\nchr1\t3\t5\n")
    (tmp_path / "rows.csv").write_text("a,b,c\n1,2,2\n4,9,1\n3,5,7\n")
    assert PCA(1).fit(read(tmp_path / "peaks.bed", separator="\t")).mean_ == pytest.approx([8 / 3, 16 / 3])
    assert PCA(1).fit(tmp_path).n_features_in_ == 3


def test_a_text_file_is_refused_among_genotypes(cohort):
    (text := cohort.with_name("peaks.bed")).write_text("chr1\t10\t20\n")
    with pytest.raises(ValueError, match="not a PLINK 1 genotype file"):
        read([cohort, text])


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bed", lambda data: data[:-1], "truncated"),
        (".bed", lambda data: data[:2] + b"\0" + data[3:], "damaged"),
        (".bim", lambda data: data[: data.index(b"\n") + 1], "truncated"),
        (".bim", lambda data: data.replace(b"\trs2\t", b"\t"), "line 3, has 5 fields"),
        (".fam", lambda data: b"", "no samples"),
        (".fam", None, "needs cohort.fam"),
    ],
)
def test_damaged_files(cohort, suffix, damage, message):
    path = cohort.with_suffix(suffix)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read(cohort)


def test_a_missing_call_is_named(cohort):
    row, column = np.argwhere(np.isnan(genotypes()))[0]
    with pytest.raises(ValueError, match=f"cohort.bed, sample '{row:03}', variant 'rs{column}_A"):
        PCA(3).fit(cohort)


def test_files_in_an_object_store(cohort):
    store = pytest.importorskip("fsspec").filesystem("memory")
    for path in cohort.parent.iterdir():
        store.pipe(f"/genotypes/{path.name}", path.read_bytes())
    assert_array_equal(rows_of(read("memory://genotypes/cohort.bed")), genotypes())
    store.rm("/genotypes", recursive=True)


def test_a_file_that_changes_is_noticed(cohort):
    source = read(cohort)
    cohort.with_suffix(".bim").write_text(cohort.with_suffix(".bim").read_text().replace("A\tG", "G\tA"))
    with pytest.raises(ValueError, match="has changed"):
        model().fit(source)


def test_the_calls_are_never_all_in_memory(tmp_path):
    calls = np.tile(genotypes(300, 500), 36)
    source = read(write_bed(tmp_path / "long.bed", calls))
    pca = model(2, memory_limit="20MB", device="cpu", svd_solver="full")
    pca.fit_transform(source)  # so that imports are not counted
    tracemalloc.start()
    pca.fit_transform(source)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20e6 < calls.nbytes


def test_an_excluded_variant_counts_as_absent(tmp_path):
    calls = genotypes()
    pca = PCA(2, standardize="binomial", missing="mean").fit(write_bed(tmp_path / "fitted.bed", calls))
    other_strand = [Variant("1", "rs0", "100", "T", "C"), *variants(399, first=1)]
    new = write_bed(tmp_path / "new.bed", calls, other_strand)
    with pytest.raises(ValueError, match="exclude"):
        pca.transform(new)
    with pytest.warns(UserWarning, match="missing calls"):
        scores = pca.transform(read(new, exclude="rs0"))
    calls[:, 0] = np.nan
    assert_allclose(scores, pca.transform(calls), atol=1e-4)


def test_an_allele_that_the_fit_never_saw_is_no_alarm():
    rng = np.random.default_rng(0)
    calls = rng.binomial(2, rng.uniform(0.005, 0.5, 4000), (500, 4000)).astype("f4")
    fitted, new = calls[:100], calls[100:]
    assert new[:, fitted.std(axis=0) == 0].any(axis=1).mean() > 0.1
    pca = PCA(2, standardize="binomial", missing="mean").fit(fitted)
    assert pca.diagnose(new)["spe_alarm"].mean() < 0.05
