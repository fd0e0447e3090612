//! An axis of a chart: where its labelled ticks are, and where a value falls along it.

/// The most steps between ticks on an axis of numbers.
const MAX_STEPS: f64 = 5.0;
/// With steps this large, labels are written in thousands, such as `20k`.
const MIN_STEP_IN_THOUSANDS: f64 = 1e4;

/// An axis that runs from 0 to its last tick.
pub struct Axis {
    pub ticks: Vec<Tick>,
}

pub struct Tick {
    pub value: f64,
    pub label: String,
}

impl Axis {
    /// Returns an axis with up to six round values, from 0 to at least `largest`.
    ///
    /// The step is the smallest of 1, 2 or 5 times a power of ten with which five steps reach
    /// `largest`. For 730, five steps of 100 fall short, so the step is 200 and the axis ends at
    /// 800.
    pub fn numbers(largest: f64) -> Self {
        // An axis needs a length, even if all values are zero or one is not finite.
        let largest = if largest.is_normal() { largest } else { 1.0 };
        let power_of_ten = 10f64.powf((largest / MAX_STEPS).log10().floor());
        let step = [1.0, 2.0, 5.0]
            .map(|factor| factor * power_of_ten)
            .into_iter()
            .find(|step| step * MAX_STEPS >= largest)
            .unwrap_or(10.0 * power_of_ten);
        let decimals = (-step.log10().floor()).max(0.0) as usize;
        let steps = (largest / step).ceil() as u32;

        let ticks = (0..=steps).map(|index| {
            let value = f64::from(index) * step;
            let label = if step >= MIN_STEP_IN_THOUSANDS && value > 0.0 {
                format!("{}k", value / 1e3)
            } else {
                format!("{value:.decimals$}")
            };
            Tick { value, label }
        });
        Self {
            ticks: ticks.collect(),
        }
    }

    /// Returns an axis with these labels at the values 0, 1, 2 and so on.
    pub fn categories(labels: &[&str]) -> Self {
        let ticks = labels.iter().enumerate().map(|(index, &label)| Tick {
            value: index as f64,
            label: label.into(),
        });
        Self {
            ticks: ticks.collect(),
        }
    }

    /// Returns how far along the axis `value` is, from 0 at its start to 1 at its end.
    pub fn fraction(&self, value: f64) -> f64 {
        value / self.ticks.last().map_or(1.0, |tick| tick.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(largest: f64) -> String {
        let ticks = Axis::numbers(largest).ticks;
        let labels: Vec<String> = ticks.into_iter().map(|tick| tick.label).collect();
        labels.join(" ")
    }

    #[test]
    fn ticks_are_round_and_reach_the_largest_value() {
        assert_eq!(labels(730.0), "0 200 400 600 800");
        assert_eq!(labels(0.23), "0.00 0.05 0.10 0.15 0.20 0.25");
        assert_eq!(labels(51_000.0), "0 20k 40k 60k");
        assert_eq!(labels(0.0), labels(1.0));
    }
}
