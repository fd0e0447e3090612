//! A line chart as inline SVG. Its colours come from the page's style sheet, so it follows light and dark.

use maud::{Markup, html};

use crate::report::table::figure;

const WIDTH: f64 = 460.0;
const HEIGHT: f64 = 250.0;
/// The plot's edges.
const LEFT: f64 = 52.0;
const RIGHT: f64 = WIDTH - 18.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = HEIGHT - 42.0;
const COLOURS: usize = 8;

#[derive(Default)]
pub struct Chart<'a> {
    pub title: &'a str,
    pub x_label: &'a str,
    /// Names for the places 0, 1, 2 … on the x axis, in place of numbers.
    pub x_names: &'a [&'a str],
    pub series: Vec<Series>,
    pub lines: bool,
    pub dots: bool,
}

pub struct Series {
    /// Shown in a legend, unless it is empty.
    pub name: String,
    pub colour: usize,
    pub points: Vec<(f64, f64)>,
}

impl Chart<'_> {
    /// Nothing, if there are no points.
    pub fn render(mut self) -> Markup {
        self.series.retain(|series| !series.points.is_empty());
        let largest = |of: fn(&(f64, f64)) -> f64| {
            self.series
                .iter()
                .flat_map(|s| &s.points)
                .map(of)
                .fold(0.0, f64::max)
        };
        let y_ticks = ticks(largest(|point| point.1));
        let x_ticks = match self.x_names {
            [] => ticks(largest(|point| point.0)),
            names => names
                .iter()
                .enumerate()
                .map(|(place, &name)| (place as f64, name.into()))
                .collect(),
        };
        let end = |ticks: &[(f64, String)]| ticks.last().map_or(1.0, |tick| tick.0);
        let tenth = |value: f64| (value * 10.0).round() / 10.0;
        let x = |value: f64| tenth(LEFT + value / end(&x_ticks) * (RIGHT - LEFT));
        let y = |value: f64| tenth(BOTTOM - value / end(&y_ticks) * (BOTTOM - TOP));
        let class = |series: &Series| format!("c{}", series.colour % COLOURS);
        html! {
            @if !self.series.is_empty() {
                figure {
                    figcaption { (self.title) }
                    svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(self.title) {
                        @for (value, label) in &y_ticks {
                            line.grid x1=(LEFT) x2=(RIGHT) y1=(y(*value)) y2=(y(*value)) {}
                            text x=(LEFT - 7.0) y=(y(*value) + 4.0) text-anchor="end" { (label) }
                        }
                        @for (value, label) in &x_ticks {
                            text x=(x(*value)) y=(BOTTOM + 17.0) text-anchor="middle" { (label) }
                        }
                        text x=(LEFT.midpoint(RIGHT)) y=(HEIGHT - 6.0) text-anchor="middle" { (self.x_label) }
                        @for series in &self.series {
                            g class=(class(series)) {
                                @if self.lines {
                                    polyline points={ @for point in &series.points { (x(point.0)) "," (y(point.1)) " " } } {}
                                }
                                @for point in series.points.iter().filter(|_| self.dots || series.points.len() == 1) {
                                    circle cx=(x(point.0)) cy=(y(point.1)) r="3" { title { (series.name) " " (figure(point.1)) } }
                                }
                            }
                        }
                    }
                    (legend(self.series.iter().map(|series| (series.colour, series.name.as_str()))))
                }
            }
        }
    }
}

pub fn legend<'a>(entries: impl Iterator<Item = (usize, &'a str)>) -> Markup {
    html! {
        p.legend {
            @for (colour, name) in entries.filter(|(_, name)| !name.is_empty()) {
                span { i class={ "c" (colour % COLOURS) } {} (name) } " "
            }
        }
    }
}

/// Up to six round values from 0 that reach `largest`, with their labels.
fn ticks(largest: f64) -> Vec<(f64, String)> {
    let largest = if largest.is_normal() { largest } else { 1.0 };
    let power = 10f64.powf((largest / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0]
        .map(|factor| factor * power)
        .into_iter()
        .find(|step| step * 5.0 >= largest)
        .unwrap_or(10.0 * power);
    let decimals = (-step.log10().floor()).max(0.0) as usize;
    let label = |value: f64| {
        if step >= 1e4 && value > 0.0 {
            format!("{}k", value / 1e3)
        } else {
            format!("{value:.decimals$}")
        }
    };
    (0..=(largest / step).ceil() as u32)
        .map(|index| f64::from(index) * step)
        .map(|value| (value, label(value)))
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn ticks_are_round_and_reach_the_largest_value() {
        let labels = |largest| {
            super::ticks(largest)
                .into_iter()
                .map(|(_, label)| label)
                .collect::<Vec<_>>()
                .join(" ")
        };
        assert_eq!(labels(730.0), "0 200 400 600 800");
        assert_eq!(labels(0.23), "0.00 0.05 0.10 0.15 0.20 0.25");
        assert_eq!(labels(51_000.0), "0 20k 40k 60k");
        assert_eq!(labels(0.0), labels(1.0));
    }
}
