from fedwin.store.image_scores import log_withheld_scores


def test_a_simulation_tells_the_score_that_a_small_unseen_site_did_not_send(simulate, tmp_path, caplog):
    run = simulate(tmp_path, "method=fedavg", "rounds=1", "min_images=40")
    entry = run.summary()["sites"]["hospital_04"]
    assert (entry["score"], entry["reason"], entry["metrics"]) == (None, "too few images", {})
    caplog.clear()
    log_withheld_scores(run)
    (message,) = caplog.messages
    assert message.startswith("AUC at hospital_04 is ")
    assert f"it has {entry['images']} images, under min_images=40" in message
