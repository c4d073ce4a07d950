from benchmarks.report import report
from benchmarks.results import Result, Settings


def result(name, rival, **more):
    times = {"eager": [0.008], "rival": [rival], "challenger": [0.001]}
    return Result(name, errors={"rival": 0.0, "challenger": 1e-7}, times=times, **more)


def test_the_summary_has_the_geometric_mean_and_the_worst_case():
    assert report([result("a", 0.008), result("b", 0.0005)], Settings()).splitlines() == [
        "### Speed",
        "",
        "| workload | eager ms | inductor ms | kiln ms | over eager | over inductor | error |",
        "|---|--:|--:|--:|--:|--:|--:|",
        "| a | 8 | 8 | 1 | 8.00x | 8.00x | 1.0e-07 |",
        "| b | 8 | 0.5 | 1 | 8.00x | 0.50x | 1.0e-07 |",
        "| geometric mean |  |  |  | 8.00x | 2.00x |  |",
        "| worst |  |  |  | 8.00x | 0.50x | 1.0e-07 |",
    ]


def test_the_worst_share_of_compile_time_is_the_largest():
    results = [result(str(n), 0.001, cold_seconds={"rival": 10.0, "challenger": n}) for n in (1.0, 4.0)]
    *_, mean, worst = report(results, Settings()).splitlines()
    assert (mean.split()[-2], worst.split()[-2]) == ("0.20", "0.40")


def test_a_failed_workload_is_named_and_voids_the_summary():
    text = report([result("a", 0.002), Result("b", failure="wrong result\ndetails")], Settings())
    assert "b FAILED: wrong result" in text
    assert "| geometric mean |" + "  |" * 6 in text.splitlines()


def test_operators_left_to_aten_are_listed():
    text = report([result("a", 0.002, operators={"aten::sort": 2})], Settings())
    assert "a leaves to ATen: sort x2" in text
