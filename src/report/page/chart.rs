//! Draws a line or scatter chart as inline SVG. Its colours come from the page's style sheet, so it
//! follows the reader's light or dark theme.

use maud::{Markup, html};

use super::axis::Axis;
use crate::report::table::format_number;

/// The size of the drawing, in SVG units. The page scales it to fit.
const WIDTH: f64 = 460.0;
const HEIGHT: f64 = 250.0;
/// The edges of the plot area. The margins at the left and bottom hold the labels.
const LEFT: f64 = 52.0;
const RIGHT: f64 = WIDTH - 18.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = HEIGHT - 42.0;
/// Where the y axis's labels end.
const Y_LABELS_RIGHT: f64 = LEFT - 7.0;
/// How far below its grid line a label's baseline is, which centres the text on the line.
const Y_LABEL_DROP: f64 = 4.0;
/// The baselines of the x axis's labels and of its title.
const X_LABELS_BASELINE: f64 = BOTTOM + 17.0;
const X_TITLE_BASELINE: f64 = HEIGHT - 6.0;
/// The number of colour classes, `c0` to `c7`, in `page.css`.
const COLOURS: usize = 8;

/// A chart whose axes both start at zero.
#[derive(Default)]
pub struct Chart<'a> {
    /// The caption, which also says what the y axis shows.
    pub title: &'a str,
    /// The title of the x axis.
    pub x_label: &'a str,
    /// Labels for the x values 0, 1, 2 and so on. If this is empty, the axis shows numbers.
    pub x_names: &'a [&'a str],
    pub series: Vec<Series>,
    /// Whether to join each series' points with a line.
    pub lines: bool,
    /// Whether to draw a dot at each point. A series with only one point always gets its dot.
    pub dots: bool,
}

/// A set of points in one colour.
pub struct Series {
    /// The name in the chart's legend. An empty name is left out of the legend.
    pub name: String,
    /// An index into the page's colours, which wraps around.
    pub colour: usize,
    /// The `(x, y)` values.
    pub points: Vec<(f64, f64)>,
}

impl Chart<'_> {
    /// Renders the chart with its caption and legend, or nothing if it has no points.
    pub fn render(mut self) -> Markup {
        self.series.retain(|series| !series.points.is_empty());
        if self.series.is_empty() {
            return html! {};
        }
        let plot = self.plot();
        let legend_entries = self
            .series
            .iter()
            .map(|series| (series.colour, series.name.as_str()));
        html! {
            figure {
                figcaption { (self.title) }
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(self.title) {
                    (plot.render_axes(self.x_label))
                    @for series in &self.series { (self.render_series(series, &plot)) }
                }
                (legend(legend_entries))
            }
        }
    }

    /// Chooses axes that hold every point.
    fn plot(&self) -> Plot {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let largest_x = points().map(|&(x, _)| x).fold(0.0, f64::max);
        let largest_y = points().map(|&(_, y)| y).fold(0.0, f64::max);
        Plot {
            x_axis: match self.x_names {
                [] => Axis::numbers(largest_x),
                labels => Axis::categories(labels),
            },
            y_axis: Axis::numbers(largest_y),
        }
    }

    fn render_series(&self, series: &Series, plot: &Plot) -> Markup {
        html! {
            g class=(colour_class(series.colour)) {
                @if self.lines {
                    polyline points={
                        @for &(x, y) in &series.points { (plot.x(x)) "," (plot.y(y)) " " }
                    } {}
                }
                @if self.dots || series.points.len() == 1 {
                    @for &(x, y) in &series.points {
                        // A browser shows the title when the pointer rests on the dot.
                        @let value = format_number(y);
                        circle cx=(plot.x(x)) cy=(plot.y(y)) r="3" {
                            title { (series.name) " " (value) }
                        }
                    }
                }
            }
        }
    }
}

/// Maps a chart's values to SVG coordinates.
struct Plot {
    x_axis: Axis,
    y_axis: Axis,
}

impl Plot {
    fn x(&self, value: f64) -> f64 {
        round_to_tenth(LEFT + self.x_axis.fraction(value) * (RIGHT - LEFT))
    }

    /// Returns the coordinate of `value`. In SVG, y grows downwards.
    fn y(&self, value: f64) -> f64 {
        round_to_tenth(BOTTOM - self.y_axis.fraction(value) * (BOTTOM - TOP))
    }

    /// Renders the horizontal grid lines, the labels of both axes and the x axis's title.
    fn render_axes(&self, x_title: &str) -> Markup {
        html! {
            @for tick in &self.y_axis.ticks {
                @let y = self.y(tick.value);
                line.grid x1=(LEFT) x2=(RIGHT) y1=(y) y2=(y) {}
                text x=(Y_LABELS_RIGHT) y=(y + Y_LABEL_DROP) text-anchor="end" { (tick.label) }
            }
            @for tick in &self.x_axis.ticks {
                @let x = self.x(tick.value);
                text x=(x) y=(X_LABELS_BASELINE) text-anchor="middle" { (tick.label) }
            }
            text x=(LEFT.midpoint(RIGHT)) y=(X_TITLE_BASELINE) text-anchor="middle" { (x_title) }
        }
    }
}

/// Renders a legend from `(colour, name)` pairs, and leaves out those with an empty name.
pub fn legend<'a>(entries: impl Iterator<Item = (usize, &'a str)>) -> Markup {
    html! {
        p.legend {
            @for (colour, name) in entries.filter(|(_, name)| !name.is_empty()) {
                span { i class=(colour_class(colour)) {} (name) } " "
            }
        }
    }
}

fn colour_class(colour: usize) -> String {
    format!("c{}", colour % COLOURS)
}

/// Rounds a coordinate. More digits would enlarge the page and make no visible difference.
fn round_to_tenth(coordinate: f64) -> f64 {
    (coordinate * 10.0).round() / 10.0
}
