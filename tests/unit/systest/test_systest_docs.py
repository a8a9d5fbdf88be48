import re
from pathlib import Path

PAGE = (Path(__file__).parents[3] / "docs" / "systest.md").read_text()
EXAMPLE = re.search(r"```sql\n(.*?)```", PAGE, re.DOTALL)[1]


def test_documented_example_passes(run_systest, write_file):
    write_file("boilers.test", EXAMPLE)
    run = run_systest()
    assert (run.exit_status, len(run.cases)) == (0, 4)


def test_failure_output_matches_documentation(run_systest, write_file):
    write_file("boilers.test", EXAMPLE.replace("1000,2.5", "1000,2.6"))
    assert re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1] in run_systest().stdout


def test_all_options_are_documented(run_systest):
    options = set(re.findall(r"(?<= )--[a-z][\w-]+(?=[ ,\n])", run_systest("--help").stdout)) - {"--help"}
    assert len(options) > 20
    assert [option for option in options if f"`{option}" not in PAGE] == []
