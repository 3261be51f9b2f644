//! The model's figures, the queues on each kind of ring and on the bus, and the examples.

mod bus;
mod devices;
mod examples;
mod queues;

use xlio_flex::Model;

#[test]
fn the_model_gives_the_published_figures() {
    for (gbps, queues, totals) in [
        (100.0, 512, (89_544_708, 852_660)),
        (100.0, 1, (22_564_872, 836_792)),
        (100.0, 2048, (290_877_444, 861_876)),
        (400.0, 512, (358_090_756, 3_429_060)),
    ] {
        let parts = Model::new(gbps, queues).unwrap().memory();
        assert_eq!(
            parts.iter().fold((0, 0), |sums, part| (
                sums.0 + part.software,
                sums.1 + part.flex
            )),
            totals
        );
    }
    for (bytes, expected) in [
        (64, "16.68 33.63 76.19"),
        (1500, "48.92 98.66 98.68"),
        (4096, "51.14 103.14 99.51"),
    ] {
        let limits = Model::new(100.0, 1).unwrap().throughput(bytes);
        assert_eq!(
            format!(
                "{:.2} {:.2} {:.2}",
                limits.pcie_x8, limits.pcie_x16, limits.ethernet
            ),
            expected
        );
    }
    for (gbps, queues) in [
        (0.0, 1),
        (f64::NAN, 1),
        (1601.0, 1),
        (1.0, 0),
        (1.0, 65_537),
    ] {
        assert!(Model::new(gbps, queues).is_err());
    }
}
