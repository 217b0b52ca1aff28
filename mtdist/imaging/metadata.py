"""Study and scanner attributes of a scan."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScanMetadata:
    """Study and scanner attributes. None of them holds a name, birth date or accession number.

    A string is empty if its value is unknown, as all are for image files.

    Attributes
    ----------
    study_uid : str
        The StudyInstanceUID.
    study_date : str
        The StudyDate as YYYY-MM-DD.
    series_description : str
        The SeriesDescription without the patient's names, birth date and accession number.
    scanner : str
        The manufacturer and model.
    kernel : str
        The ConvolutionKernel.
    acquisition_key : str
        Equal for reconstructions of one acquisition and different for two acquisitions. Empty if
        the headers do not identify the acquisition.
    slice_thickness_mm : float or None
        The median SliceThickness.
    """

    study_uid: str = ""
    study_date: str = ""
    series_description: str = ""
    scanner: str = ""
    kernel: str = ""
    acquisition_key: str = ""
    slice_thickness_mm: float | None = None
