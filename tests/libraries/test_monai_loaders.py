"""MONAI's own loaders give their whole epoch under `install()`."""

from tests.support.faults import run_script


def test_thread_workers_are_left_to_torch_and_process_workers_are_protected(tmp_path):
    # torch's worker loop seeds its whole process, also when it runs on a thread.
    script = """
        import logging, pathlib
        from monai.data import Dataset, ThreadDataLoader
        import resilient_loader
        from tests.support.faults import Faults, kill

        def read(threads, faults=Faults()):
            dataset = Dataset(list(range(8)), lambda number: faults(number) or number)
            loader = ThreadDataLoader(dataset, batch_size=3, num_workers=2, use_thread_workers=threads)
            return [batch.tolist() for _ in range(2) for batch in loader]

        logging.basicConfig()
        expected = read(threads=False)
        resilient_loader.install()
        assert read(threads=False, faults=Faults(pathlib.Path(), {4: kill})) == expected
        assert read(threads=True) == expected
        print(len(expected), resilient_loader.total_stats().restarts)
    """
    output, errors = run_script(tmp_path, script)
    assert output == "6 1\n"
    assert errors.count("is not protected") == errors.count("are not processes") == 1
