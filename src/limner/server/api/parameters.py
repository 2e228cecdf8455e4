"""The parameter types and the request base class that several routers share."""

from typing import Annotated
from urllib.parse import unquote

from fastapi import Path
from pydantic import AfterValidator, BaseModel, Field

from limner.serving.schemas import MAX_BATCH_SIZE, MAX_PAGE_SIZE, STRICT_VALIDATION, IdText

MAX_MEMBERS_PER_PAGE = 10_000
MAX_OFFSET = 2**31

_MAX_ENCODED_ID_LENGTH = 9000
_MAX_RULE_LENGTH = 100_000

# Routes match the raw path, so that %2F in an id is not a separator. An id is therefore decoded here.
PathId = Annotated[str, Path(max_length=_MAX_ENCODED_ID_LENGTH), AfterValidator(unquote)]
PageSize = Annotated[int, Field(ge=1, le=MAX_PAGE_SIZE)]
IdList = Annotated[list[IdText], Field(max_length=MAX_BATCH_SIZE)]
RuleText = Annotated[str, Field(max_length=_MAX_RULE_LENGTH, examples=["spend > 500"])]


class StrictRequest(BaseModel):
    """Base class of request models. It rejects unknown fields and non-finite numbers."""

    model_config = STRICT_VALIDATION
