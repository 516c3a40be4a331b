"""How the cells of an ordered column become numbers and back: plain numbers, dates, durations and periods."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    from pandas import Series

Floats = npt.NDArray[np.float64]

# Times move in the longest of these steps that fits every training value.
_TICKS = ("1D", "1h", "1min", "1s", "1ms", "1us")


@dataclass(frozen=True)
class Ruler:
    """For plain numbers. `dtype` is that of the training column."""

    dtype: Any
    holds = "finite numbers"

    def numbers(self, cells: "Series[Any]") -> Floats:
        """NaN where a cell is missing, or is of another kind."""
        import pandas as pd

        if time_kind(cells) is not None:
            return np.full(len(cells), np.nan)
        return pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)

    def cells(self, numbers: Floats) -> "Series[Any]":
        """In the column's own dtype, if that can hold them."""
        import pandas as pd

        plain = pd.Series(numbers)
        try:
            typed = plain.astype(self.dtype)
        except (TypeError, ValueError, OverflowError):
            return plain
        exact = np.array_equal(typed.to_numpy(np.float64, na_value=np.nan), numbers, equal_nan=True)
        return typed if exact or pd.api.types.is_float_dtype(self.dtype) else plain

    def length(self, change: Any) -> Any:
        """The caller's size of a change, as a number."""
        return change

    def read(self, text: str) -> Any:
        """The time that `text` spells beyond doubt, or None."""
        try:
            return self._read(text)
        except (ValueError, OverflowError):
            return None

    def _read(self, text: str) -> Any:
        return None


@dataclass(frozen=True)
class Durations(Ruler):
    tick: Any = None
    holds = "durations"

    def numbers(self, cells: "Series[Any]") -> Floats:
        if time_kind(cells) is not type(self):
            return np.full(len(cells), np.nan)
        return (self.spans(cells) / self.tick).to_numpy(np.float64, na_value=np.nan)

    def cells(self, numbers: Floats) -> "Series[Any]":
        return self._spans_of(numbers).astype(self.dtype)

    def length(self, change: Any) -> Any:
        import pandas as pd

        if np.asarray(change).dtype.kind in "iuf":
            raise TypeError(f"the scale of a column of {self.holds} must be a pandas.Timedelta, not {change}")
        return pd.Timedelta(change) / self.tick

    def spans(self, cells: "Series[Any]") -> "Series[Any]":
        return cells.astype("timedelta64[us]")

    def _read(self, text: str) -> Any:
        import pandas as pd

        # A bare number has no unit.
        return pd.Timedelta(text) if re.search("[a-zA-Z:]", text) else None

    def _spans_of(self, numbers: Floats) -> "Series[Any]":
        import pandas as pd

        whole = pd.Series(np.round(numbers * (self.tick / pd.Timedelta("1us"))))
        # Arrow refuses to round to its own unit.
        return whole.astype("timedelta64[us]").dt.round(
            getattr(getattr(self.dtype, "pyarrow_dtype", None), "unit", "us")
        )


@dataclass(frozen=True)
class Dates(Durations):
    """Whole days are those of the calendar in `zone`, so that midnight stays midnight when clocks change."""

    zone: Any = None
    by_calendar: bool = False
    holds = "dates"

    def spans(self, cells: "Series[Any]") -> "Series[Any]":
        import pandas as pd

        times = pd.to_datetime(cells.astype(object), utc=True)
        local = times.dt.tz_convert(self.zone if self.by_calendar else None).dt.tz_localize(None)
        return local.dt.as_unit("us") - pd.Timestamp(0).as_unit("us")

    def cells(self, numbers: Floats) -> "Series[Any]":
        import pandas as pd

        times = self._spans_of(numbers) + pd.Timestamp(0).as_unit("us")
        if self.zone is not None:
            summer = np.ones(len(times), bool)
            times = times.dt.tz_localize(self.zone if self.by_calendar else "UTC", summer, "shift_forward")
            times = times.dt.tz_convert(self.zone)
        return times.astype(self.dtype)

    def _read(self, text: str) -> Any:
        """ISO 8601 alone, since 03/04/2020 is two dates. A time with no offset is in the column's zone."""
        import pandas as pd

        time = pd.to_datetime(text, format="ISO8601") if re.match(r"\d{4}-\d\d-\d\d", text) else None
        if time is None or (time.tzinfo is not None and self.zone is None):
            return None
        return time.tz_localize(self.zone) if time.tzinfo is None else time.tz_convert(self.zone)


@dataclass(frozen=True)
class Days(Dates):
    """Cells are `datetime.date`."""

    def cells(self, numbers: Floats) -> "Series[Any]":
        return Dates("datetime64[us]", self.tick).cells(numbers.round()).dt.date.astype(self.dtype)

    def _read(self, text: str) -> Any:
        time = super()._read(text)
        return time.date() if time is not None and time == time.normalize() else None


@dataclass(frozen=True)
class Periods(Ruler):
    holds = "periods of one frequency"

    def numbers(self, cells: "Series[Any]") -> Floats:
        if cells.dtype != self.dtype:
            return np.full(len(cells), np.nan)
        return np.where(cells.isna(), np.nan, cells.astype(np.int64))

    def cells(self, numbers: Floats) -> "Series[Any]":
        import pandas as pd

        ordinals = np.nan_to_num(numbers).round().astype(np.int64)
        return pd.Series(pd.PeriodIndex.from_ordinals(ordinals, freq=self.dtype.freq)).mask(np.isnan(numbers))

    def _read(self, text: str) -> Any:
        import pandas as pd

        period = pd.Period(text, self.dtype.freq)
        return period if str(period) == text else None


def time_kind(cells: "Series[Any]") -> type[Ruler] | None:
    from pandas.api.types import infer_dtype

    kinds = {"datetime64": Dates, "datetime": Dates, "date": Days, "period": Periods}
    return (kinds | {"timedelta64": Durations, "timedelta": Durations}).get(infer_dtype(cells.dropna()))


def ruler_for(cells: "Series[Any]") -> Ruler:
    """From the training cells."""
    import pandas as pd

    kind, known = time_kind(cells) or Ruler, cells.dropna()
    if not issubclass(kind, Durations):
        return kind(cells.dtype)
    zone = getattr(known.iloc[0], "tzinfo", None) if len(known) else None
    for tick in map(pd.Timedelta, _TICKS):
        local = {"zone": zone, "by_calendar": tick.days > 0} if issubclass(kind, Dates) else {}
        ruler = kind(cells.dtype, tick, **local)
        if not (ruler.spans(known).to_numpy() % tick.to_timedelta64()).any():
            break
    return ruler
