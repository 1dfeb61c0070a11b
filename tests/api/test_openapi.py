from benchmarks.service_schema import check, real_ids
from tests.api.harness import serving, store_plan


def test_schemathesis_finds_no_server_error_and_no_violation(tmp_path):
    with serving(tmp_path) as http:
        ids = real_ids(http, store_plan(http.service))
        assert check(http.url, tmp_path, ids, "--phases=examples,fuzzing", "--max-examples=3") == 0
