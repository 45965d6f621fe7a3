from benchmarks import adapters, eight_bits
from tests.support.models.checkpoints import save_language_model


def test_the_engine_has_the_error_of_the_scheme_that_simulates_it(tmp_path, capsys):
    schemes = ["up to 512, but for q, k and v", "engine, w8a8"]
    eight_bits.main(["--model", str(save_language_model(tmp_path)), "--pairs", "8", "--schemes", *schemes])
    fp8, simulated, engine = (float(row.split("|")[2]) for row in capsys.readouterr().out.splitlines()[-3:])
    assert 0.8 * simulated < engine < 1.2 * simulated < fp8


def test_the_adapters_benchmark_prints_its_ratio(tmp_path, capsys):
    adapters.main(["--like", str(save_language_model(tmp_path)), "--adapters", "2"])
    assert "times as long as the base" in capsys.readouterr().out
