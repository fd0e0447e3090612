//! The calendar days and months, in UTC, by which budgets and usage are counted.

use jiff::{Timestamp, ToSpan, civil::Date, tz::TimeZone};

/// One calendar day in UTC, and the month that it is in.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Day(Date);

impl Day {
    pub fn of(time: Timestamp) -> Self {
        Self(TimeZone::UTC.to_datetime(time).date())
    }

    pub fn start(self) -> Timestamp {
        midnight_of(self.0)
    }

    pub fn end(self) -> Timestamp {
        midnight_of(self.0.saturating_add(1.day()))
    }

    pub fn month_start(self) -> Timestamp {
        midnight_of(self.0.first_of_month())
    }

    pub fn month_end(self) -> Timestamp {
        Self(self.0.last_of_month()).end()
    }
}

fn midnight_of(date: Date) -> Timestamp {
    // This fails only at the ends of the calendar.
    let midnight = TimeZone::UTC.to_timestamp(date.into());
    midnight.unwrap_or(Timestamp::MAX)
}
