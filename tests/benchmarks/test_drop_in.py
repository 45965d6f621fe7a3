from benchmarks.drop_in import differences, gap


def test_only_numbers_may_be_close_and_only_listed_fields_may_differ():
    theirs = {"created": 1, "data": [{"score": 0.5, "index": 0}], "usage": {"a": 1}, "list": [1]}
    ours = {"created": 2, "data": [{"score": 0.75, "index": 0.0}], "usage": {"b": 1}, "list": [1, 2]}
    assert {each.place: gap(each) for each in differences(theirs, ours)} == {
        ".data[0].score": 0.25,
        ".data[0].index": float("inf"),
        ".usage": float("inf"),
        ".list": float("inf"),
    }
