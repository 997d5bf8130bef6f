"""SGLang's switches that kvtier honours do what they say."""

import psutil
import pytest

from support.cluster import Cluster, prompt


@pytest.mark.slow
def test_a_server_starts_with_them_and_its_seed_repeats(tmp_path):
    def draws():
        sampling = {"temperature": 100, "ignore_eos": True}
        return [cluster.generate(prompt(40), 8, sampling)["output_ids"] for _ in range(2)]

    switches = {"disable_cuda_graph": True, "disable_overlap_schedule": True, "chunked_prefill_size": -1}
    with Cluster(tmp_path, random_seed=7, download_dir=tmp_path / "hub", **switches) as cluster:
        assert "--disable-overlap-schedule is not needed" in cluster.log
        assert psutil.Process(cluster.pids("scheduler")[0]).environ()["HF_HUB_CACHE"] == str(tmp_path / "hub")
        first = draws()
        cluster.restart()
        assert draws() == first and first[0] != first[1]
