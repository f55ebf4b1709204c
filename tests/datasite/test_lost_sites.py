import wardsum as ws
from tests.ward import Ward
from wardsum.researcher.running.rounds import SitesLost


def test_a_lost_site_is_asked_again_only_while_an_attempt_can_be_spared(tmp_path, site_sandbox):
    ward = Ward(tmp_path, site_sandbox, sites=4)
    study = ward.approved(privacy=ws.DPSGD(epsilon=1), min_sites=3, rounds=21)
    exchange, asked = study.exchange, []

    def without_the_first_site(call, body, adder, size, last_try):
        if ward.site.email in {signed.signer for signed in call.cohort}:
            asked.append(call.release.round)
            assert not last_try
            raise SitesLost([ward.site.email])
        return exchange(call, body, adder, size, last_try)

    study.exchange = without_the_first_site
    assert {step.sites for step in study.run().history} == {3}
    assert asked == [1, 11, 21]
